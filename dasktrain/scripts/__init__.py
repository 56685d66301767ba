"""Running a command as a trial: its folder, its process, its output and its checkpoints."""
