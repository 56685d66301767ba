from dasktrain.cli.main import main

main()
