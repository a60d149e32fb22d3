"""Reports on this machine and its NPU, tries a model on it, and manages the cache."""
