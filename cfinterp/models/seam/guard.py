"""Keeps every use of a lens either right or refused.

A model's lens shares its weights, but TransformerLens knows nothing of our read-in, and some of
its methods rewrite the weights. `protect` puts a check in front of each such method. The checks are
`partial`s of module-level functions, so a deep copy of a lens calls its own methods.
"""

import contextlib
import inspect
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from cfinterp.errors import InputError, require
from cfinterp.models.fused import FusedTransformer
from cfinterp.models.recurrent import FusedRecurrent
from cfinterp.models.seam.attention_scores import show_real_scores
from cfinterp.models.seam.lens import Lens, build_lens, lens_parameters, lens_views, unshare
from cfinterp.tasks import Batch

GENERATING = ("generate", "generate_stream", "hf_generate")
PROCESSING = (
    "enable_compatibility_mode",
    "process_weights",
    "process_weights_",
    "load_and_process_state_dict",
)
USE_TO_LENS = "`lens, tokens = run.model.to_lens(batch)` makes a standalone TransformerLens model."
NEEDS_READ_IN = (
    "`run.model.lens` lacks this model's input embedding, so it cannot run by itself. Use "
    "`run.model(batch)`, `run.model.run_with_cache(batch)` or `run.model.run_with_hooks(batch)`, "
    f"and pass `run.model` to cfinterp's tools. For TransformerLens's own tools, {USE_TO_LENS}"
)
NOT_ITS_IDS = (
    "This lens reads only the token ids that `to_lens` returned with it, not `batch.inputs`. For "
    "other prompts, call `run.model.to_lens(batch, other_batch)` with all of them."
)


@dataclass(eq=False)
class Guard:
    """What the checks know of one lens."""

    net: FusedTransformer | FusedRecurrent
    """The weights that the lens was built on."""
    shared: bool = True
    """Whether a `Model` runs this lens."""
    first_id: int = 0
    """Above 0 in a lens from `to_lens` whose ids, from this one on, number embedded tokens."""
    may_centre: bool = False
    """Whether subtracting the outputs' mean would do no harm."""
    feeder: int | None = None
    """The thread whose next pass `Model` has supplied with embeddings."""
    running: list[int] = field(default_factory=list)
    """The threads that are in a pass that `_forward` has allowed."""
    processed: list[Tensor] | None = None
    """Both sets of weights as processing left them, since it ends the sharing of memory."""

    def __post_init__(self) -> None:
        self.addresses = [weight.data_ptr() for weight in self.net.parameters()]

    @property
    def current(self) -> bool:
        """Whether the lens is still its model's, and the model's weights have not moved."""
        return self.shared and self.addresses == [w.data_ptr() for w in self.net.parameters()]

    @property
    def runs_alone(self) -> bool:
        """Whether token ids are all that the lens needs."""
        spec = self.net.spec
        extras = spec.d_input or spec.n_segments or not spec.plain_positions
        return not extras and isinstance(self.net, FusedTransformer)


def guard_of(lens: Lens) -> Guard:
    """The guard of a lens that `protect` has seen."""
    return vars(lens)["_guard"]


def reads_own_tokens(lens: Lens) -> bool:
    """Whether input id i is output class i, so that the next token can serve as a target."""
    if (guard := vars(lens).get("_guard")) is None:
        return True
    spec = guard.net.spec
    return spec.d_output == spec.n_tokens and not (guard.first_id or spec.d_input)


def protect(lens: Lens, guard: Guard) -> Lens:
    """Install the checks on `lens`, and return it."""
    checks: dict[str, Any] = {
        "forward": _forward,
        "_apply": _move,
        "loss_fn": _loss,
        "tokens_to_residual_directions": _directions,
        **dict.fromkeys(GENERATING, _generate),
        **dict.fromkeys(PROCESSING, _process),
    }
    own: Any = vars(lens)
    own["_guard"] = guard
    for name, check in checks.items():
        if hasattr(type(lens), name):
            own[name] = partial(check, lens, getattr(type(lens), name))
    show_real_scores(lens)
    if hasattr(lens, "embed"):
        lens.embed.register_forward_pre_hook(partial(_embed, guard))
        if guard.net.spec.output_units:
            lens.ln_final.register_forward_pre_hook(partial(_final_norm, guard))
    return lens


@contextlib.contextmanager
def fed(lens: Lens) -> Iterator[None]:
    """Let this thread make one pass, for which the caller has hooked in the embeddings."""
    guard = guard_of(lens)
    before, guard.feeder = guard.feeder, threading.get_ident()
    try:
        yield
    finally:
        guard.feeder = before


def synchronise(lens: Lens) -> None:
    """Bring edits that replaced a lens's tensor back to the fused weights, or refuse."""
    guard = guard_of(lens)
    if guard.processed is not None:
        now = _all_weights(lens)
        require(
            len(now) == len(guard.processed) and all(map(torch.equal, now, guard.processed)),
            "Weights were changed after `run.model.lens` had been processed, so `run.model` now "
            f"has two different sets. Load the run again. To edit processed weights, {USE_TO_LENS}",
        )
    elif isinstance(guard.net, FusedTransformer):
        held = lens_parameters(lens)
        for name, view in lens_views(guard.net, lambda parameter: parameter.data).items():
            if held[name].data_ptr() != view.data_ptr():
                held[name].data = view.copy_(held[name].data)


def edited_biases(lens: Lens) -> list[str]:
    """The biases that only the lens has, such as `b_U`, which an edit has moved from zero."""
    guard = guard_of(lens)
    if guard.processed is not None or not isinstance(guard.net, FusedTransformer):
        return []
    shared = lens_views(guard.net, lambda parameter: parameter.data)
    return [
        name
        for name, weight in lens_parameters(lens).items()
        if name not in shared
        and name.rpartition(".")[2].startswith(("bias", "b_"))
        and weight.any()
    ]


def _all_weights(lens: Lens) -> list[Tensor]:
    return [*guard_of(lens).net.parameters(), *lens_parameters(lens).values()]


def _forward(lens: Lens, method: Callable[..., Any], *args: Any, **options: Any) -> Any:
    guard, thread = guard_of(lens), threading.get_ident()
    if guard.feeder == thread:
        guard.feeder = None
    elif options.get("start_at_layer") is None:
        given = args[0] if args else options.get("input")
        require(guard.runs_alone, NEEDS_READ_IN)
        require(
            not isinstance(given, Batch),
            "A lens takes token ids, not a Batch. Call `run.model(batch)`, or pass the `tokens` "
            "from `lens, tokens = run.model.to_lens(batch)`.",
        )
        if isinstance(given, Tensor) and given.is_floating_point():
            require(given.shape[-1] == lens.cfg.d_model, NOT_ITS_IDS)
    guard.running.append(thread)
    try:
        return method(lens, *args, **options)
    finally:
        guard.running.remove(thread)


def _final_norm(guard: Guard, *_: Any) -> None:
    require(
        threading.get_ident() in guard.running,
        "`run.model.lens.W_U` lacks the units of this task's outputs, so a logit lens through it "
        f"would be wrong. {USE_TO_LENS}",
    )


def _embed(guard: Guard, _: nn.Module, inputs: tuple[Any, ...]) -> None:
    require(guard.runs_alone or threading.get_ident() in guard.running, NEEDS_READ_IN)
    if guard.first_id and inputs:
        ids = inputs[0]
        require(((ids >= guard.first_id) & (ids < guard.net.spec.n_tokens)).all(), NOT_ITS_IDS)


def _loss(lens: Lens, method: Callable[..., Any], *args: Any, **options: Any) -> Any:
    require(
        reads_own_tokens(lens),
        "The next-token loss has no meaning here, because the input ids are not this model's "
        "output classes. Compare the outputs at `batch.read_at` with `batch.targets`.",
    )
    return method(lens, *args, **options)


def _generate(lens: Lens, method: Callable[..., Any], *args: Any, **options: Any) -> Any:
    require(
        guard_of(lens).runs_alone and reads_own_tokens(lens),
        "TransformerLens cannot generate with this model, because it cannot embed the model's "
        "outputs as new inputs. Make each prompt with `run.task`, and call `run.model(batch)`.",
    )
    return method(lens, *args, **options)


def _directions(
    lens: Lens, method: Callable[..., Any], tokens: Any
) -> Float[Tensor, "... d_model"]:
    """Include the final norm's gain and the output scale, which `cache.logit_attrs` would omit."""
    gain = getattr(lens.ln_final, "w", None)
    gain = getattr(lens.ln_final, "weight", None) if gain is None else gain
    directions, net = method(lens, tokens), guard_of(lens).net
    scales = net.output_units.scale.to(directions).expand(net.spec.d_output)
    directions = directions * scales[tokens].reshape(*directions.shape[:-1], 1)
    return directions if gain is None else directions * gain


def _move(lens: Lens, method: Callable[..., Any], change: Any, *args: Any, **options: Any) -> Any:
    """Casting or moving gives a lens new memory, after which its model cannot use it."""
    guard = guard_of(lens)
    weight = guard.net.read_out.weight
    moved = change(weight.new_zeros(1))
    if guard.current and (moved.dtype, moved.device) != (weight.dtype, weight.device):
        if not guard.runs_alone:
            lens.cfg.device, lens.cfg.dtype = str(weight.device), weight.dtype  # `to` set them
            raise InputError(
                "`run.model.lens` shares its weights with `run.model`, so it cannot be cast or "
                f"moved alone. Call `run.model.to(...)`. Or {USE_TO_LENS}"
            )
        warnings.warn(
            "This lens is now a separate copy, and its hooks no longer apply to `run.model`. To "
            "cast or move the model itself, call `run.model.to(...)`.",
            stacklevel=3,
        )
        guard.shared = False
    return method(lens, change, *args, **options)


def _process(lens: Lens, method: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Fold norms and centre weights only in ways that leave the outputs as they are."""
    guard = guard_of(lens)
    named = inspect.signature(method).bind(lens, *args, **options).arguments
    del named["self"]
    if named.get("no_processing"):
        return method(lens, **named)
    require(
        guard.runs_alone,
        f"Processing the weights of `run.model.lens` would change `run.model`. {USE_TO_LENS} "
        "Process that one.",
    )
    require(
        not named.setdefault("center_unembed", False) or guard.may_centre,
        "center_unembed=True would subtract the mean from this model's outputs. Leave it out.",
    )
    _rehearse(guard.net, method, named)
    if guard.current:
        synchronise(lens)
    unshare(lens)
    held, guard.shared = guard.current, False  # one processing method calls another
    try:
        result = method(lens, **named)
    finally:
        guard.shared = held
    if guard.shared:
        guard.processed = [weight.detach().clone() for weight in _all_weights(lens)]
    return result


def _rehearse(net: Any, method: Callable[..., Any], named: dict[str, Any]) -> None:
    """Process a spare lens first: some of TransformerLens's steps are wrong for some blocks."""
    spare = unshare(build_lens(net))
    count = min(net.spec.n_ctx, 16)
    ids = net.spec.n_tokens - 1 - torch.arange(count)[None] % net.spec.n_tokens
    ids = ids.to(net.read_out.weight.device)
    named = {**named, "center_unembed": False}
    if "state_dict" in named:
        named["state_dict"] = spare.state_dict()
    with torch.no_grad():
        before = spare(ids)
        method(spare, **named)
        error = (spare(ids) - before).abs().max()
    require(
        error <= max(1e-3, 10 * torch.finfo(before.dtype).eps) * before.abs().max(),
        "With these options, this version of TransformerLens would change the outputs of a model "
        "with these blocks, so the weights are left as they were. Try fold_ln=False, without "
        "refactor_factored_attn_matrices. The lens from `run.model.to_lens(batch)` has its final "
        "norm folded already, which is all that logit attribution needs.",
    )
