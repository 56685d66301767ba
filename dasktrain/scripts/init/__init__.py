"""Writing a pipeline for an existing script or W&B sweep file."""
