"""Search, train and evaluate PyTorch models on Dask, with a resume that can be trusted."""

__version__ = "0.1.0"
