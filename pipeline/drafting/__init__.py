"""Guesses the next tokens of a reply, so that one step can check several."""
