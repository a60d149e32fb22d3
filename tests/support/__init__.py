"""Recipes, tiny models and reference results that tests share."""
