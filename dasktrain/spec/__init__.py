"""The pipeline specification: reading, validating and planning it as immutable data."""
