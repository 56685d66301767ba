"""The training loop, from stages down to optimizer steps."""
