"""Rewrites an exported model into graphs whose every dimension can be fixed."""
