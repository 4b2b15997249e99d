"""Tests on one GPU: `scripts/test gpu`. They need only pytest and the training stack."""
