"""Lets NeMo and Megatron, which assume CUDA, train on CPU ranks over gloo. A GPU run never imports this folder."""
