"""The trainer's data: from a desc to splits, and from splits to batches."""
