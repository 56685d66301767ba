"""The built-in trainer. Start at `entry`, with the trial functions `train` and `evaluate`."""
