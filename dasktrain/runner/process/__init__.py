"""The process tree of a runner, from the fork server down to one process for each trial."""
