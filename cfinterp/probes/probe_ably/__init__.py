"""Probe-Ably's configs, parameter files and data files."""
