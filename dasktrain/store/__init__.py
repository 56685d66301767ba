"""The run folder: every path in it, the `.reports` files, the lock and the views."""
