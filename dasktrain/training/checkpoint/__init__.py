"""Writing and reading the trainer's checkpoints."""
