"""Objectives that make a loss of their own from a model's losses for each token."""
