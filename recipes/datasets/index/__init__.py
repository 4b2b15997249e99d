"""What one pass over a data set finds, kept on disk so that later commands and every rank can map it."""
