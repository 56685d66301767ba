"""Recording one model's forward and backward pass as a trace of operators."""
