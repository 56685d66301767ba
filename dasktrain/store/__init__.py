"""The run folder: its paths, `.reports` journals and lock, and deliveries and backups."""
