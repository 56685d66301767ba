"""Training several trials as one batched model. docs/internals.md explains how."""
