"""What the training of every model shares: the fit, checkpoints, optimiser, precision and DDP."""
