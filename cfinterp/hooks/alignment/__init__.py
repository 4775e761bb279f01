"""Distributed alignment search: learning the subspace that carries a variable."""
