"""A recurrent baseline with TransformerLens's hook points. `resid_post` is a layer's hidden state.

An edit reaches the layers above, but not the same layer's later steps.
"""

from types import SimpleNamespace
from typing import Any

from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens import ActivationCache, HookedRootModule
from transformer_lens.hook_points import HookPoint

from cfinterp.models.recurrent import FusedRecurrent


class _HookedLayer(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.hook_resid_pre, self.layer, self.hook_resid_post = HookPoint(), layer, HookPoint()

    def forward(self, x: Float[Tensor, "batch pos d_model"]) -> Float[Tensor, "batch pos d_model"]:
        return self.hook_resid_post(self.layer(self.hook_resid_pre(x))[0])


class _ReadOut(nn.Module):
    def __init__(self, net: FusedRecurrent) -> None:
        super().__init__()
        self.weight, self.units = net.read_out.weight, net.output_units

    def forward(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_output"]:
        return self.units(x @ self.weight.T)


class HookedRecurrent(HookedRootModule):
    """Shares its layers with `net`. `Model` feeds the embeddings in, as it does for transformers."""

    def __init__(self, net: FusedRecurrent) -> None:
        super().__init__()
        self.cfg = SimpleNamespace(
            n_layers=net.config.n_layers,
            n_heads=0,
            d_model=net.config.d_model,
            n_ctx=net.spec.n_ctx,
            d_vocab=net.spec.n_tokens,
            d_vocab_out=net.spec.d_output,
        )
        self.hook_embed, self.hook_pos_embed = HookPoint(), HookPoint()
        self.blocks = nn.ModuleList(map(_HookedLayer, net.blocks))
        self.unembed = _ReadOut(net)
        self.setup()

    def forward(self, ids: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch _ d_output"]:
        blank = self.unembed.weight.new_zeros(*ids.shape, self.cfg.d_model)
        x = self.hook_embed(blank) + self.hook_pos_embed(blank)
        for block in self.blocks:
            x = block(x)
        return self.unembed(x)

    def run_with_cache(self, *inputs: Any, **options: Any) -> tuple[Tensor, Any]:
        outputs, cache = super().run_with_cache(*inputs, **options)
        return outputs, ActivationCache(cache, self, not options.get("remove_batch_dim"))
