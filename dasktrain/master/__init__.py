"""The head node: it decides through `core`, records in `store`, and runs the Dask scheduler."""
