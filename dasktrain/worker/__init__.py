"""A node: its Dask worker and plugin, its devices, its runners and its transfers."""
