"""The user's code and data files: finding, hashing and copying them, and importing the copy."""
