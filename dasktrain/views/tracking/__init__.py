"""A run on a tracking server: one more view of `.reports`, sent by a process of its own."""
