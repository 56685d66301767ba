"""From a request to a running master: load the pipeline, check it, and admit it to a folder."""
