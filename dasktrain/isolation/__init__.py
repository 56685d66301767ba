"""A trial's sandbox, in which it reads the project's files but writes only its own copies."""
