"""The implementation of `dasktrain top`: who uses each GPU, and who waits."""
