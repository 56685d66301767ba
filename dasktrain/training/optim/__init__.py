"""Optimizers and learning rate schedulers, built from the trainer's settings."""
