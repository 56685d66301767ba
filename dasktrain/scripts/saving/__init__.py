"""Following the checkpoints and models that a script saves."""
