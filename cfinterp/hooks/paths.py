"""Path patching (Wang et al. 2022): a head's effect along one edge, with other heads held fixed."""

from collections.abc import Iterable

import pandas as pd

from cfinterp.errors import require, require_choice
from cfinterp.hooks.contrast import Twin, moves, twins
from cfinterp.hooks.edits import Edit
from cfinterp.hooks.patching import directed, with_effects
from cfinterp.hooks.replay import Metric
from cfinterp.hooks.sites import Head, Positions, check_heads, sites_of
from cfinterp.models import Model
from cfinterp.models.lens import Lens
from cfinterp.models.running import Prompts, lens_of


def path_patch(
    model: Model | Lens,
    clean: Prompts,
    corrupt: Prompts,
    metric: Metric | None = None,
    *,
    receiver: Head | None = None,
    input: str = "v",
    senders: Iterable[Head] | None = None,
    through_mlps: bool = True,
    direction: str = "noise",
    read_at: Positions = None,
    max_bytes: int | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """A row a sender: layer, head, and the columns of `patch`.

    Only what passes from the sender to the `receiver` head's `input`, "q", "k" or "v", is patched;
    with no receiver, what passes straight to the output. The path may run through MLPs unless
    `through_mlps` is off. By default every earlier head is a sender.
    """
    lens = lens_of(model)
    require_choice("input", input, ("q", "k", "v"))
    target = None if receiver is None else check_heads(lens, [receiver])[0]
    end = lens.cfg.n_layers if target is None else target[0]
    chosen = [head for head in check_heads(lens, senders) if senders is not None or head[0] < end]
    require(
        chosen and all(layer < end for layer, _ in chosen),
        f"A sender must lie in an earlier layer than the receiver, which is in layer {end}.",
    )
    held = ["z", *["mlp_out"] * (not through_mlps and "mlp_out" in sites_of(lens))]
    base, source, measure = directed(model, clean, corrupt, direction, read_at, metric)

    def cells(twin: Twin) -> list[list[Edit]]:
        own = twin.base_values([(site, layer) for layer in range(end) for site in held])
        lent = twin.source_values([("z", layer) for layer in range(end)])
        direct = [
            [Edit(*key, values) for key, values in own.items() if key[1] >= layer]
            + [Edit("z", layer, lent["z", layer], [head])]
            for layer, head in chosen
        ]
        if target is None:
            return direct
        twin.replay.check_live(input, end)
        # The receiver's z is what gets patched, since a key or value may serve several heads.
        arriving = twin.replay.record(direct, (input, end))
        leaving = twin.replay.record([[Edit(input, end, each)] for each in arriving], ("z", end))
        return [[Edit("z", end, each, [target[1]])] for each in leaving]

    found = moves(twins(model, base, source, measure, max_bytes), cells)
    return with_effects(pd.DataFrame(chosen, columns=["layer", "head"]), found, direction, seed)
