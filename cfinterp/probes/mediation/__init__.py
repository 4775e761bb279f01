"""Latent causal probing: how much of a probe's accuracy is the model's?"""

from cfinterp.probes.mediation.measurements import mediate, paper_probes

__all__ = ["mediate", "paper_probes"]
