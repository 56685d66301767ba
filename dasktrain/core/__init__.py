"""The state of a run and the decisions that follow from it. No I/O, clock or thread."""
