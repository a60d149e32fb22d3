"""The command that fits a draft head."""
