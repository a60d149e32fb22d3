"""A reply's options, the sampling of its tokens, and the writing of its text."""
