"""Proposing, pruning and promoting the trials of a search."""
