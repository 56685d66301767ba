"""A node among the other users of its machine: tickets, and the programs on its GPUs."""
