"""Megatron-FSDP, made to serve any model and to double-buffer all of its blocks."""
