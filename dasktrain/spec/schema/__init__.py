"""The keys of a pipeline, by group: their types, defaults and merging rules."""
