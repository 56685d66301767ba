"""Reading a pipeline from YAML or Python objects, and applying overrides."""
