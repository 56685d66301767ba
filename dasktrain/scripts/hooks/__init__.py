"""Hooks by which a command's Python tells its runner what it does, in the order that it does it.

The limits that `guard.py` states hold for these files too.
"""
