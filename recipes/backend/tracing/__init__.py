"""One step of the full model on fake tensors, for its peak memory. No GPU is needed, and no values are computed."""
