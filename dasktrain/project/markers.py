"""The files by which a folder inside a project is known not to belong to it."""

REPORTS = ".reports"
"""The name of a run's journals. A folder that holds one is a run folder, or a step's."""
VIRTUAL_ENVIRONMENT = "pyvenv.cfg"
CONDA_ENVIRONMENT = "conda-meta"
