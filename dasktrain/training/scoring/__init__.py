"""What the model's outputs mean, and how they become losses and metrics."""
