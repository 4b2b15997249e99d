"""Tests on one GPU: `scripts/test gpu`. They need pytest and the training stack, and nothing else of the other tests."""
