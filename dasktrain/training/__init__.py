"""The built-in trainer. `entry` holds its two trial functions."""
