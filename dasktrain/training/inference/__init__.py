"""Scoring and predicting with fixed weights, of one model or of an ensemble."""
