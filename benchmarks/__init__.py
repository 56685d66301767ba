"""Measurements of dasktrain, as whole processes. Run them from the root of the checkout."""
