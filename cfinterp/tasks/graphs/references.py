"""The reference that needs no derivation: the mean outcome under the intervention."""

import torch
from jaxtyping import Float
from torch import Tensor

from cfinterp.devices import seeded
from cfinterp.tasks.batch import Batch
from cfinterp.tasks.graphs.declaration import Declaration

DRAWS = 256


def interventional_mean(declared: Declaration, batch: Batch) -> Float[Tensor, "batch outcome"]:
    """The outcomes at each prompt's new value and true parameters, averaged over fresh noise.

    The noise is a fixed Latin hypercube. So the mean is exact for additive symmetric noise, and a
    prompt's reference does not depend on the batch that it is in.
    """
    noise = {}
    for name, root in declared.graph.roots.items():
        if not root.shared:
            order = torch.randperm(DRAWS, generator=seeded("hypercube", name))
            noise[name] = root.quantile((order + 0.5) / DRAWS).to(batch.inputs.device)
    means = []
    for chunk in batch.chunks(2048):
        roots = {
            name: noise[name].expand(len(chunk), -1)
            if name in noise
            else chunk.latents[name][:, :1]
            for name in declared.graph.roots
        }
        outcomes = declared.stack(declared.run(roots, chunk.latents["value"]), declared.outcomes)
        means.append(outcomes.mean(1))
    return torch.cat(means)
