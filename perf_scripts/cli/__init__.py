"""The entry point, the command that trains, and the generators of the reference and the keywords' types."""
