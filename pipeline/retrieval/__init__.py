"""Embeddings of texts, and the index of passages that a retrofitted model reads."""
