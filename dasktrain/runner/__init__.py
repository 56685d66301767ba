"""What runs inside the pinned process: `Trial`, and the loading of the user's code."""
