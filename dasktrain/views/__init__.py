"""CSV, JSON, TensorBoard's events and words about a run, all made from its state."""
