"""Prompts and words from the user's own texts."""
