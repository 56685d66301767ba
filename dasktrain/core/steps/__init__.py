"""Decisions about one step: which trial runs next, and what its end means."""
