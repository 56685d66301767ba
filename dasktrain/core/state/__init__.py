"""The events of a run, and the state that replaying them gives."""
