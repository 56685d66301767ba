"""Samplers, pruners and ranking: pure functions of what a search has seen."""
