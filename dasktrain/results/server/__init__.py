"""`dasktrain serve`: the report's own page, fed as the runs of a folder grow."""
