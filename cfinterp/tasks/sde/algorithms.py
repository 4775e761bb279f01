"""Two accounts of one counterfactual step. `step` counts the values that a model predicts."""

from jaxtyping import Float, Int
from torch import Tensor

from cfinterp.causal import Graph
from cfinterp.tasks.batch import Batch, take


def at_step(batch: Batch, step: Int[Tensor, " batch"]) -> Batch:
    """The same prompts, each asking only for its prediction number `step`."""
    assert batch.targets is not None
    read_at = take(batch.read_at.flatten(1), step)
    return batch.replace(
        read_at=read_at,
        targets=_pick(batch.targets, step),
        weights=take(batch.read_weights.flatten(1), step),
        latents=batch.latents | {"step": step},
        positions={"twin": step + 2, "previous": read_at - 1, "step": read_at},
        relations=(),
    )


def _pick(
    values: Float[Tensor, "batch event 2 channel"], step: Int[Tensor, " batch"]
) -> Float[Tensor, "batch channel"]:
    return take(values.flatten(1, 2), step)


_LAST = {"last_value": lambda counterfactual, step: _pick(counterfactual, step)}

ALGORITHMS = {
    "shift": Graph(
        **_LAST,
        factual_increment=lambda factual, step: _pick(factual.diff(dim=1), step),
        answer=lambda last_value, factual_increment: last_value + factual_increment,
    ),
    "abduct": Graph(
        **_LAST,
        noise_increment=lambda noise, step: _pick(noise, step),
        drift=lambda counterfactual, noise, step: _pick(counterfactual.diff(dim=1) - noise, step),
        answer=lambda last_value, drift, noise_increment: last_value + drift + noise_increment,
    ),
}
"""`shift` copies the factual increment. `abduct` adds the true noise to the true new drift."""
