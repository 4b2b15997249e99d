"""The data of language models: from records to documents, to tokens, to sequences. None of it needs torch."""
