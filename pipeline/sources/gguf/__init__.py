"""GGUF files: finding one, and converting it once to an IR like those of the exporter."""
