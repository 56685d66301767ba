"""Rules between keys, which need neither files nor the user's code."""
