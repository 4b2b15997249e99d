"""The features that all families share. Each file has a feature's options, what they imply, and their rules.

Rules that read files or need the memory estimate are in `recipes.checks`.
"""
