"""The pipeline as validated, immutable data."""
