"""How good the searches are: `python -m benchmarks.search_quality`."""
