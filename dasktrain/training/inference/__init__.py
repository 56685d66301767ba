"""Predicting with saved models, alone or as an ensemble."""
