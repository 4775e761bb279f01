"""One way to run any model, ours or pretrained, with hooks and a chunk of prompts at a time."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Shaped
from torch import Tensor

from cfinterp.errors import require
from cfinterp.models.direct import KeysValues, run_block
from cfinterp.models.fused import FusedTransformer
from cfinterp.models.hooking import READ_ONLY, SITES, Hook, Key, hook_name, state_of, users_hooks
from cfinterp.models.model import Model
from cfinterp.models.products import fast_products
from cfinterp.models.prompts import Prompts, check_tokens, read_tokens, token_batch
from cfinterp.models.read_in import exact_product
from cfinterp.models.seam.anatomy import Anatomy, examine, visible_keys
from cfinterp.models.seam.guard import reads_own_tokens
from cfinterp.models.seam.lens import Lens, evaluating
from cfinterp.models.seam.resuming import unembedding_only
from cfinterp.tasks import Batch, Pairs
from cfinterp.tasks.batch import take

CHUNK_BYTES = {"cpu": 2**26, "other": 2**30}
"""About what one layer's activations take in a chunk."""


class _Seen(Exception):
    """Ends a pass once every site has been read."""


class Adapter:
    """The shape of any model that the hook tools accept, and the one way in which they run it.

    Args:
        model: `run.model`, or a TransformerLens model.

    Attributes:
        n_layers: The number of blocks.
        n_heads: The heads in each block; 0 for a recurrent model.
        d_model: The width of the residual stream.
        d_vocab: The number of token ids.
        d_output: The number of output channels or classes.
        output_scales: The scale of each output channel, or one scale for all of them.
        n_ctx: The longest prompt, in tokens.
        is_causal: Whether a token sees only those before it.
        has_mlps: Whether its blocks have MLPs.
        sites: The names of the sites that mean in this model what they mean in every other.
        editable: Those of the sites at which an edit can be trusted.

    Example:
        >>> import cfinterp
        >>> from cfinterp.models import Adapter
        >>> shape = Adapter(cfinterp.load("repeat").model)
        >>> shape.n_layers, shape.n_heads, "mlp_out" in shape.sites
        (2, 4, False)
    """

    def __init__(self, model: Model | Lens) -> None:
        self.model = model
        self.anatomy: Anatomy | None = None
        """What running a pretrained model showed. Our own models need no such check."""
        units: tuple[tuple[float, float], ...] = ()
        if isinstance(model, Model):
            cfg, spec, self.state = model.config, model.spec, state_of(model.fused)
            self.d_vocab, self.d_output, self.n_ctx = spec.n_tokens, spec.d_output, spec.n_ctx
            recurrent, bare = cfg.recurrent, cfg.kind == "attn_only"
            units = spec.output_units
        else:
            _check_lens(model)
            cfg, self.state = model.cfg, state_of(model)
            self.d_vocab, self.n_ctx = cfg.d_vocab, cfg.n_ctx
            self.d_output = cfg.d_vocab_out if cfg.d_vocab_out > 0 else cfg.d_vocab
            recurrent, bare = not cfg.n_heads, getattr(cfg, "attn_only", False)
            if "_guard" not in vars(model):
                self.anatomy = self._examined()
            else:
                units = vars(model)["_guard"].net.spec.output_units
        self.output_scales = tuple(scale for _, scale in units) or (1.0,)
        if self.anatomy is not None:
            present = {site for site, _ in self.anatomy.hooks}
        elif recurrent:
            present = {"resid_pre", "resid_post"}
        else:
            present = {s for s in SITES if not (bare and s.startswith(("mlp", "resid_mid")))}
        self.sites = [site for site in SITES if site in present]
        live = self.anatomy.editable if self.anatomy else present
        self.editable = [site for site in self.sites if site in live and site not in READ_ONLY]
        self.is_causal = self.anatomy is None or self.anatomy.causal
        self.has_mlps = not (bare or recurrent)
        self.n_heads: int = cfg.n_heads if present & {"z", "pattern"} else 0
        self.n_layers: int = cfg.n_layers
        self.d_model: int = cfg.d_model

    def _examined(self) -> Anatomy:
        with self.state.lock:
            if self.state.anatomy is None:
                self.state.anatomy = examine(self.model)
        return self.state.anatomy

    @property
    def lens(self) -> Lens:
        """The TransformerLens model itself. For one of ours, this builds it."""
        return self.model.lens if isinstance(self.model, Model) else self.model

    @property
    def device(self) -> torch.device:
        """Where the model's inputs must go."""
        return next(self.model.parameters()).device

    def visible_keys(self, length: int) -> Bool[Tensor, "layer query key"]:
        """The keys that each query can see in each layer, in a prompt without padding."""
        if self.anatomy is None:
            visible = torch.ones(length, length, dtype=torch.bool, device=self.device).tril()
            return visible.expand(self.n_layers, -1, -1)
        with self.state.running(None):
            return visible_keys(self.model, self.anatomy, length)

    def as_batch(
        self, prompts: Prompts, attention_mask: Shaped[Tensor, "..."] | None = None
    ) -> Batch:
        """`prompts` as a batch. For plain tokens, each token's target is the next real one."""
        if isinstance(prompts, Batch | Pairs):
            batch = prompts.base if isinstance(prompts, Pairs) else prompts
            require(len(batch) > 0, "The batch is empty; give at least one prompt.")
            require(
                attention_mask is None, "A Batch carries its own mask; leave attention_mask out."
            )
            return batch
        lens = None if isinstance(self.model, Model) else self.model
        prompts, attention_mask = read_tokens(lens, prompts, attention_mask)
        if isinstance(self.model, Model):
            require(
                self.model.spec.plain_positions and not self.model.spec.n_segments,
                "This model reads more than its tokens' ids. Pass the batch, not `batch.inputs`.",
            )
            predicts_next = self.d_output == self.d_vocab
        else:
            predicts_next = reads_own_tokens(self.model)
        return token_batch(prompts, attention_mask, self.is_causal and predicts_next)

    def chunk_size(
        self, batch: Batch, budget: int | None = None, outputs: bool = True, first: int = 0
    ) -> int:
        """How many such prompts fit in `budget` bytes, when run from the position `first` on."""
        budget = budget or CHUNK_BYTES.get(self.device.type, CHUNK_BYTES["other"])
        inside = (batch.length - first) * (2 * self.n_heads * batch.length + 12 * self.d_model)
        cache = 0 if isinstance(self.model, Model) else 2 * self.n_layers * first * self.d_model
        logits = outputs * batch.read_at[0].numel() * max(self.d_vocab, self.d_output)
        return max(1, budget // (4 * (inside + cache + logits)))

    def chunks(
        self, batch: Batch, budget: int | None = None, outputs: bool = True
    ) -> Iterator[Batch]:
        """The batch in parts that fit, each on the model's device."""
        for chunk in batch.chunks(self.chunk_size(batch, budget, outputs)):
            yield chunk.to(self.device)

    def holding(self, hooks: list[Hook]) -> contextlib.AbstractContextManager[None]:
        """Apply `hooks` to every pass inside the block, however the model is called."""
        return self.state.holding(hooks, self._built_lens)

    def attached_hooks(self) -> tuple[list[Hook], set[int]]:
        """What now changes the model's passes: our standing hooks, and the ids of all others."""
        lens = self._built_lens
        with self.state.running(None):
            return self.state.standing, set() if lens is None else users_hooks(lens)

    def runs_directly(self) -> bool:
        """Whether passes can bypass the lens, because it holds nothing that the weights lack."""
        return isinstance(self.model, Model) and not self.model.needs_lens()

    def predict(self, batch: Batch, grad: bool = False) -> Float[Tensor, "batch ..."]:
        """The outputs at `batch.read_at`, on the model's device."""
        return torch.cat([self.run(chunk, grad=grad) for chunk in self.chunks(batch)])

    def run(
        self, chunk: Batch, hooks: Sequence[Hook] = (), grad: bool = False
    ) -> Float[Tensor, "batch ..."]:
        """The outputs at a chunk's `read_at`, with `hooks` applied after any standing ones."""
        with self.passing(chunk, grad):
            if self.runs_directly():
                if not (hooks or self.state.standing):
                    return precise(self.model.fused(self.model.checked(chunk)))
                if self.n_heads:
                    embedded = self.model.fused.read_in(self.model.checked(chunk))
                    return self.run_blocks(chunk, hooks, embedded)[0]
            return self.run_lens(chunk, hooks)

    def observe(
        self,
        chunk: Batch,
        keys: Iterable[Key],
        reduce: Callable[[str, Tensor], Any] = lambda _, activation: activation,
        run: Callable[[list[Hook]], Any] | None = None,
    ) -> dict[Key, Any]:
        """`reduce(site, activation)` at each key, from a pass (or `run`) that stops at the last."""
        seen: dict[Key, Any] = {}
        wanted = list(dict.fromkeys(keys))

        def read(key: Key, activation: Tensor, _: Batch) -> None:
            seen[key] = reduce(key[0], activation)
            if len(seen) == len(wanted):
                raise _Seen

        with contextlib.suppress(_Seen):
            (run or partial(self.run, chunk))([Hook(key, partial(read, key)) for key in wanted])
        missing = [hook_name(*key) for key in wanted if key not in seen]
        require(not missing, f"This model never runs {', '.join(missing)}. Choose other sites.")
        return {key: seen[key] for key in wanted}

    @contextlib.contextmanager
    def passing(self, chunk: Batch, grad: bool = False) -> Iterator[None]:
        """Hold the model for one pass. The three ways of running below need this around them."""
        with (
            self.state.running(chunk),
            torch.set_grad_enabled(grad),
            fast_products(self.d_model, self.device),
        ):
            yield

    def run_blocks(
        self,
        chunk: Batch,
        hooks: Sequence[Hook],
        x: Float[Tensor, "batch pos d_model"],
        layer: int = 0,
        past: Callable[[int], KeysValues] | None = None,
    ) -> tuple[Float[Tensor, "batch ..."], list[tuple[Tensor, KeysValues]]]:
        """Run our own blocks from `layer`, on the stream `x` at the chunk's last positions.

        Returns the outputs, and each block's residual stream, keys and values.
        """
        net: FusedTransformer = self.model.fused  # type: ignore[assignment]
        everything, left = [*self.state.standing, *hooks], []
        at = (chunk.read_at - (chunk.length - x.shape[1])).clamp_min(0)
        for index, block in list(enumerate(net.blocks))[layer:]:
            watched = [site for (site, number), _ in everything if number == index]
            tap = partial(apply_hooks, everything, chunk, index)
            # In a late-starting pass, nothing reads the last block's other positions.
            last = past is not None and index == self.n_layers - 1 and not watched
            only = at if last and at.ndim == 1 and x.shape[1] > 1 else None
            left.append(run_block(block, x, tap, watched, past(index) if past else None, only))  # type: ignore[arg-type]
            x, at = left[-1][0], at if only is None else torch.zeros_like(at)
        outputs = exact_product(net.ln_final(take(x, at)), net.read_out.weight.T)
        return precise(net.output_units(outputs)), left

    def run_lens(
        self, chunk: Batch, hooks: Sequence[Hook], first: int = 0, **options: Any
    ) -> Float[Tensor, "batch ..."]:
        """Run the lens without dropout, on the tokens from `first` on. `options` go to the lens."""
        lens, at = self.lens, (chunk.read_at.reshape(len(chunk), -1) - first).clamp_min(0)
        with evaluating(lens), self.state.on_lens(lens, hooks), unembedding_only(lens, at):
            if isinstance(self.model, Model):
                outputs = self.model(chunk)
            else:
                require(
                    not chunk.inputs.is_floating_point(),
                    "Real-valued prompts need their read-in: pass `run.model`, not a lens. A lens "
                    "from `run.model.to_lens(batch)` takes the token ids that came with it.",
                )
                check_tokens(chunk.inputs, self.n_ctx, self.d_vocab)
                if chunk.mask is not None:
                    options["attention_mask"] = chunk.mask.long()
                outputs = lens(chunk.inputs[:, first:], **options)
        require(
            isinstance(outputs, Tensor)
            and outputs.shape[:-1] == at.shape
            and hasattr(lens, "unembed"),
            "This model has no output at each token, so only its activations can be read. Load it "
            "with a language-modelling head to measure its outputs.",
        )
        return precise(outputs.reshape(*chunk.read_at.shape, -1))

    @property
    def _built_lens(self) -> Lens | None:
        return self.model.built_lens if isinstance(self.model, Model) else self.model


def _check_lens(model: Any) -> None:
    inner = getattr(getattr(model, "original_model", None), "config", None)
    require(
        not getattr(inner, "is_encoder_decoder", False) and not hasattr(model, "decoder"),
        "This is an encoder-decoder model, in which a layer and a position could belong to either "
        "half. The hook tools take decoder-only and encoder-only models; for this one, use "
        "TransformerLens's `run_with_cache` and `run_with_hooks`.",
    )
    require(
        hasattr(model, "hook_dict") and hasattr(model, "blocks"),
        "Pass `run.model` or a TransformerLens model with one stack of `blocks`, not this "
        f"{type(model).__name__}. `cfinterp.models.load_pretrained` loads a Hugging Face model.",
    )


def apply_hooks(
    hooks: Iterable[Hook], chunk: Batch, layer: int, site: str, activation: Tensor
) -> Tensor:
    """The activation after each of the hooks at this site, in turn."""
    for key, function in hooks:
        if key == (site, layer) and (changed := function(activation, chunk)) is not None:
            activation = changed
    return activation


def precise(x: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """`x` in float32, or in float64 if it is already."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
