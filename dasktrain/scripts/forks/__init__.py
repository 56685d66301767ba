"""Starting a Python script as a fork of a process that has imported its libraries."""
