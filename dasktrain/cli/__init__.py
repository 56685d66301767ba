"""The `dasktrain` command: arguments, printing and exit status."""
