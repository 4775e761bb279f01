"""Scoring and describing where heads attend."""
