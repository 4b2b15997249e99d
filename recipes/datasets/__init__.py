"""A reader for each kind of training input. None of them needs torch."""
