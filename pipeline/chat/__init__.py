"""The chat command: ``python -m pipeline.chat``."""
