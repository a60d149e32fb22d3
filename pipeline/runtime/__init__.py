"""Runs the rewritten graphs: devices, compiled models and the KV cache."""
