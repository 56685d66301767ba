"""Carries out what `core` decides: records events, receives uploads, exports and backs up."""
