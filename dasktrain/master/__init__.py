"""Carries out what `core` decides: it records events, takes uploads, exports and backs up."""
