"""Patches that every Python process of a trial gets, through `startup/sitecustomize.py`.

They run in the user's Python, which may be 3.8 and may lack dasktrain. So they import only
fast-loading parts of the standard library, and each other by relative names.
"""
