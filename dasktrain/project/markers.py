"""File names that mark a folder or a file inside a project as none of its data."""

REPORTS = ".reports"
"""The name of a run's journals. A folder that holds one is a run folder, or a step's."""
VIRTUAL_ENVIRONMENT = "pyvenv.cfg"
CONDA_ENVIRONMENT = "conda-meta"
FOREIGN_FOLDER_MARKERS = (REPORTS, VIRTUAL_ENVIRONMENT, CONDA_ENVIRONMENT)
LOGS_AND_SCRIPTS = (".log", ".out", ".err", ".py", ".sh")
"""Users read and change these during a run. The guard notes a script that a trial runs."""
