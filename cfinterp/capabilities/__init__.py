"""Hierarchical component analysis of benchmark tables, and how far to trust its result."""

from cfinterp.capabilities.hca import Hierarchy, fit
from cfinterp.capabilities.resampling import Stability, sensitivity, stability
from cfinterp.capabilities.scaling import scaling_laws
from cfinterp.capabilities.simulation import synthetic
from cfinterp.capabilities.subspaces import subspace_distances
from cfinterp.capabilities.tables import read_table

__all__ = [
    "Hierarchy",
    "Stability",
    "fit",
    "read_table",
    "scaling_laws",
    "sensitivity",
    "stability",
    "subspace_distances",
    "synthetic",
]
