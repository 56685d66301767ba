"""Running a trace for all models of a stack at once."""
