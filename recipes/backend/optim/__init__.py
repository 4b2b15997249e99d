"""The optimizer's step, and the rules by which it can update the weights."""
