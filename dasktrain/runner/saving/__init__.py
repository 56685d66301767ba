"""Saving a function's checkpoints and models, and pairing models with reports."""
