"""Lets NeMo and Megatron train on fake tensors and fake ranks, for `--trace`. A real run never imports this folder."""
