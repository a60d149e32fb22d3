"""An OpenAI-compatible server: ``python -m pipeline.serve``."""
