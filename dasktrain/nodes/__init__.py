"""The Dask scheduler, the nodes that have joined it, and the providers that bring nodes."""
