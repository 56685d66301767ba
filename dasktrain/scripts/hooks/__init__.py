"""Hooks through which a command's Python processes tell the runner what they do, in order.

Like `isolation/patches`, they run in the user's Python (3.8 on) and use only the standard library.
"""
