"""The tuned path, which needs torch alone: fused layers, attention, experts, loss and optimizer, and compiling."""
