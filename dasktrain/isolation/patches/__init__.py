"""Patches for every Python process of a trial. They run on Python 3.8, without dasktrain."""
