"""``python -m pipeline.kvmap``: what the KV cache holds and costs."""
