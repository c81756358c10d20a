"""Text as numbers: which columns hold it, and the encoders that turn it into a wide, sparse matrix."""
