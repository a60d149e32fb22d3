"""``static-llm models``: the models on disk, and some to begin with."""
