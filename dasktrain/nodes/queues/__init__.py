"""Worker jobs in a batch queue, with one module for each value of `queues.system`."""
