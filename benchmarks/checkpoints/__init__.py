"""Generate checkpoints with random weights, for the conversion benchmark. Each model has a module."""
