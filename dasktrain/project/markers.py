"""File names that mark a folder or a file inside a project as none of its data."""

REPORTS = ".reports"
"""The file name of a journal, which marks a run's or a step's folder."""
VIRTUAL_ENVIRONMENT = "pyvenv.cfg"
CONDA_ENVIRONMENT = "conda-meta"
EXPORT = ".dasktrain-export"
"""Marks the folder that `dasktrain export` has written, which holds a copy of the code."""
FOREIGN_FOLDER_MARKERS = (REPORTS, EXPORT, VIRTUAL_ENVIRONMENT, CONDA_ENVIRONMENT)
LOGS_AND_SCRIPTS = (".log", ".out", ".err", ".py", ".sh")
"""Suffixes of files that users edit during a run, and that are therefore not tracked as data."""
