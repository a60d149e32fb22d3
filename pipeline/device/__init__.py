"""Device profiles, compiled models, and the executors that run them on a KV cache."""
