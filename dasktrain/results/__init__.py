"""Looking at runs, live or ended. Nothing here writes to one, or runs its code."""
