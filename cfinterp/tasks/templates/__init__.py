"""Tasks on tokens and texts, from a graph of classes and a text with slots."""
