"""Training several trials as one batched model, under `trainer.fuse`."""
