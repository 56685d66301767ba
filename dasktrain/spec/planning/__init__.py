"""From a validated pipeline to the trials of each step."""
