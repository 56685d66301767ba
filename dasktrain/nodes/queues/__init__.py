"""Worker jobs in a batch queue. A queue system is one module here, named in `spec.queues`."""
