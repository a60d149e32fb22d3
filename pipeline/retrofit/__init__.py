"""Lets a model read from a folder of documents, at a fixed cost for each token."""
