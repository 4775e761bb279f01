"""Circuits of edges: attribution, exact patching and faithfulness."""
