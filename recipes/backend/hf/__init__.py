"""Each architecture as transformers or diffusers has it: which tensor is which, and how to sample from it."""
