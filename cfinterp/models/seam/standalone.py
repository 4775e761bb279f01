"""A copy of a model that TransformerLens can run from token ids alone.

Where a token is more than its id, the copy's embedding table holds the given prompts' own embedded
tokens, and the new ids number its rows.
"""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Int
from torch import Tensor, nn

from cfinterp.errors import require
from cfinterp.models.fused import FusedTransformer
from cfinterp.models.read_in import OutputUnits, position_ids
from cfinterp.models.seam.guard import Guard, protect
from cfinterp.models.seam.lens import build_lens, unshare
from cfinterp.tasks import Batch

MAX_TABLE_VALUES = 2**27
"""The most embedded values, tokens times d_model, that one lens holds: 512 MB in float32."""


@torch.inference_mode(False)
@torch.no_grad()
def standalone(fused: FusedTransformer, batches: Sequence[Batch]) -> tuple[Any, ...]:
    """A lens with weights of its own, followed by each batch's token ids."""
    net, first_id = copy.deepcopy(fused), 0
    if Guard(net).runs_alone and all(batch.position_ids is None for batch in batches):
        tokens = [batch.inputs.clone() for batch in batches]
    else:
        # No row below this is ever used, so `batch.inputs` or a target cannot pass for an id.
        first_id = max(net.spec.n_tokens, net.spec.d_output)
        tokens = _tabulate(net, batches, first_id)
    weight = net.read_out.weight.mul_(net.output_units.scale[:, None])
    bias = weight @ net.ln_final.bias + net.output_units.location
    weight.mul_(net.ln_final.weight)
    net.ln_final.reset_parameters()
    net.spec = dataclasses.replace(
        net.spec,
        n_tokens=len(net.read_in.tokens),
        d_input=0,
        n_segments=0,
        output_scale=1.0,
        output_units=(),
        plain_positions=True,
    )
    net.output_units = OutputUnits(net.spec).to(weight)
    lens = unshare(build_lens(net))
    lens.b_U.copy_(bias)
    if hasattr(lens, "enable_compatibility_mode"):
        # Logit attribution asks for this mode. So does the logit lens of a model with one output,
        # whose check of itself otherwise allows no rounding error at all.
        lens.enable_compatibility_mode(disable_warnings=True, no_processing=True)
    example = batches[0].inputs if batches[0].targets is None else batches[0].targets
    guard = Guard(net, shared=False, first_id=first_id, may_centre=not example.is_floating_point())
    return protect(lens, guard), *tokens


def _tabulate(
    net: FusedTransformer, batches: Sequence[Batch], first_id: int
) -> list[Int[Tensor, "_batch _pos"]]:
    """Give `net` a row for each distinct embedded token, and return each batch's rows."""
    read_in, sizes = net.read_in, [len(batch) * batch.length for batch in batches]
    most = MAX_TABLE_VALUES // net.config.d_model
    require(
        sum(sizes) <= most,
        f"These prompts have {sum(sizes):,} tokens, and one lens holds {most:,}. Pass fewer.",
    )
    # TransformerLens gives every prompt the same positions. If they differ, they join the table.
    places = [position_ids(batch) for batch in batches]
    longest = max(places, key=lambda each: each.shape[1])[0]
    alike = all((each == longest[: each.shape[1]]).all() for each in places)
    embed = read_in.content if alike else read_in
    rows = torch.cat([embed(batch).flatten(0, 1) for batch in batches])
    table, ids = rows.cpu().unique(dim=0, return_inverse=True)
    read_in.tokens = nn.Parameter(F.pad(table, (0, 0, first_id, 0)).to(rows.device))
    if read_in.positions is not None:
        read_in.positions[: len(longest)] = read_in.positions[longest] if alike else 0
    parts = zip((ids + first_id).to(rows.device).split(sizes), batches, strict=True)
    return [part.view(len(batch), -1) for part, batch in parts]
