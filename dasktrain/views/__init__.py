"""CSV, JSON, TensorBoard's events and text summaries of a run, all made from its state."""
