"""Running a trace's operations for all models of a stack at once."""
