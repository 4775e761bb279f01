"""Ablating and patching heads, neurons and layers."""
