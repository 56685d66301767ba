"""File names that mark a folder inside a project as not being part of the project."""

REPORTS = ".reports"
"""The name of a run's journals. A folder that holds one is a run folder, or a step's."""
VIRTUAL_ENVIRONMENT = "pyvenv.cfg"
CONDA_ENVIRONMENT = "conda-meta"
FOREIGN_FOLDER_MARKERS = (REPORTS, VIRTUAL_ENVIRONMENT, CONDA_ENVIRONMENT)
