"""The run folder: its paths, `.reports` journals and lock, and uploads and backups."""
