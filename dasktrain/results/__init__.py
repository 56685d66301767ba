"""Reading runs, live or ended. Nothing here changes a run's state, or runs its code."""
