"""Starting a run: load the pipeline, validate it, compare it with the stored run, and serve it."""
