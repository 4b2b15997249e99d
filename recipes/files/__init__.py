"""Plumbing for files: decoding text, finding paths, writing atomically, and the header of safetensors."""
