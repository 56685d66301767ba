"""The dispatcher, which gives cores and GPUs to steps."""
