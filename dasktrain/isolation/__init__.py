"""A trial's view of the project: it reads the project's files, and writes only its own copy."""
