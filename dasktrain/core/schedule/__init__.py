"""Scheduling: which steps get which cores and GPUs, and who is blamed for a failure."""
