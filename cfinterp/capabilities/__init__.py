"""Hierarchical component analysis of benchmark tables, and how far to trust its result."""

from cfinterp.arguments import convert_arguments
from cfinterp.capabilities.evidence import Evidence
from cfinterp.capabilities.hca import Hierarchy, fit
from cfinterp.capabilities.resampling import Stability, sensitivity, stability
from cfinterp.capabilities.scaling import scaling_curve, scaling_laws
from cfinterp.capabilities.simulation import synthetic
from cfinterp.capabilities.subspaces import subspace_distances
from cfinterp.capabilities.tables import Table, read_table

__all__ = [
    "Evidence",
    "Hierarchy",
    "Stability",
    "Table",
    "fit",
    "read_table",
    "scaling_curve",
    "scaling_laws",
    "sensitivity",
    "stability",
    "subspace_distances",
    "synthetic",
]
convert_arguments(globals())
