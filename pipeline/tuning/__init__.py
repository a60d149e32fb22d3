"""Training on the CPU: a draft head on a model's own text, or RETRO's layers on documents."""
