"""Fits a draft head to a model, on text that the model writes itself."""
