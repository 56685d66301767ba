"""Seeding and restoring the global random number generators of a trial."""
