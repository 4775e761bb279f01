"""A released path to the seam with TransformerLens, which is in `seam/`."""

from cfinterp.models import load_pretrained as load_pretrained
from cfinterp.models.seam.lens import Lens as Lens
