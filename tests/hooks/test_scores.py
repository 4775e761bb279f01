import math

import numpy as np
import pytest
import torch
from transformer_lens import head_detector

from cfinterp import InputError, hooks


def scores_of(table, kind):
    return torch.tensor(
        table[table["kind"] == kind].pivot(index="layer", columns="head", values="score").to_numpy()
    ).float()


@pytest.mark.parametrize("kind", ["previous_token", "duplicate_token", "induction"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_scores_equal_attention_on_transformer_lens_masks(pretrained, tokens, kind, family):
    model = pretrained(family)
    _, cache = model.run_with_cache(tokens)
    make_mask = getattr(head_detector, f"get_{kind}_head_detection_pattern")
    masks = torch.stack([make_mask(row[None]) for row in tokens])
    attention = torch.stack(
        [(cache["pattern", i] * masks[:, None]).sum((0, 2, 3)) for i in range(3)]
    )
    table = hooks.head_scores(model, tokens)
    assert list(table) == ["layer", "head", "kind", "query", "score", "low", "high", "chance"]
    torch.testing.assert_close(scores_of(table, kind), attention / masks.any(-1).sum())


def test_a_planted_head_scores_one_and_a_uniform_head_scores_chance(regression):
    model, task = regression
    batch = task.sample(40)

    def plant(pattern, hook):
        pattern = torch.ones_like(pattern).tril()
        pattern[torch.arange(40), 1, batch.positions["query"]] = torch.eye(batch.length)[
            batch.positions["y_z"]
        ]
        return pattern / pattern.sum(-1, keepdim=True)

    model.lens.add_hook("blocks.1.attn.hook_pattern", plant)
    table = hooks.head_scores(model, batch).set_index(["kind", "layer", "head"])
    planted, uniform = table.loc["abduction", 1, 1], table.loc["abduction", 1, 0]
    assert (planted["query"], planted["score"], planted["high"]) == ("query", 1, 1)
    assert 0.9 < planted["low"] < 1  # a few prompts cannot show that a share is always 1
    assert uniform["query"] == "index"
    assert uniform["score"] == pytest.approx(uniform["chance"])
    assert uniform["chance"] == pytest.approx((1 / (2 * batch.latents["n"] + 1)).mean().item())
    assert uniform["low"] < uniform["score"] < uniform["high"]


def test_prefix_matching_on_real_values_needs_a_repeated_input(regression):
    model, task = regression
    assert "induction" not in set(hooks.head_scores(model, task.sample(8))["kind"])
    assert hooks.head_scores(model, task.sample(8), "induction")["score"].isna().all()
    batch = task.prefix_batch(8, n=5)
    j = (batch.latents["x"] == batch.latents["x_cf"][:, None]).all(-1).long().argmax(1)
    assert (j != batch.latents["z"]).all()
    pattern = model.run_with_cache(batch)[1]["pattern", 2]
    expected = pattern[torch.arange(8), :, -1, 2 * j + 1].mean(0)
    torch.testing.assert_close(scores_of(hooks.head_scores(model, batch), "induction")[2], expected)
    with pytest.raises(InputError, match=r"Unknown kind.*abduction_x"):
        hooks.head_scores(model, batch, "copying")


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_copying_equals_the_full_circuits_eigenvalues(pretrained, tokens, family):
    model = pretrained(family)
    centre = torch.eye(32) - (family == "gpt2") / 32
    block, unembed = model.blocks[1], model.W_U - model.W_U.mean(1, keepdim=True)
    values = block.attn.W_V[3 if len(block.attn.W_V) == 4 else 1]
    circuit = model.W_E @ (centre * block.ln1.weight) @ values @ block.attn.W_O[3]
    eigenvalues = np.linalg.eigvals(
        (circuit @ (centre * model.ln_final.weight) @ unembed).detach().double()
    )
    found = scores_of(hooks.head_scores(model, tokens, "copying"), "copying")[1, 3]
    assert found.item() == pytest.approx(eigenvalues.sum().real / abs(eigenvalues).sum(), abs=1e-3)


def test_padding_and_bfloat16_leave_scores_as_they_are(pretrained, tokens):
    model = pretrained("llama")
    plain = hooks.head_scores(model, tokens)
    padded = torch.nn.functional.pad(tokens, (3, 0), value=3)
    found = hooks.head_scores(model, padded, attention_mask=padded != 3)
    np.testing.assert_allclose(found[["score", "chance"]], plain[["score", "chance"]], atol=1e-4)
    half = hooks.head_scores(model.to(torch.bfloat16), tokens)
    np.testing.assert_allclose(half["score"], plain["score"], atol=0.04)


def test_chance_for_a_bidirectional_model_counts_every_token(pretrained, tokens):
    table = hooks.head_scores(pretrained("bert"), tokens, "previous_token")
    assert table["chance"].to_numpy() == pytest.approx(1 / 12)


def test_descriptions_of_a_planted_previous_token_head(repeat):
    model, task = repeat
    previous = torch.eye(14).roll(-1, 1).tril()
    previous[0, 0] = 1
    model.lens.add_hook("blocks.0.attn.hook_pattern", lambda p, hook: previous.expand_as(p))
    summary = hooks.describe_attention(model, task.sample(6))
    heads = summary.heads.set_index(["measure", "layer", "head"])
    assert heads.loc[("entropy", 0, 1), "value"] == 0
    assert heads.loc[("entropy", 0, 1), "chance"] == pytest.approx(
        math.log2(math.factorial(14)) / 14
    )
    assert heads.loc[("distance", 0, 1), "value"] == pytest.approx(13 / 14)
    roles = summary.roles.set_index(["layer", "head", "query_role", "key_role"])["attention"]
    assert roles[0, 0, "other", "first"] == pytest.approx(1 / 13)
    assert roles.groupby(level=[0, 1, 2]).sum().to_numpy() == pytest.approx(1)
    torch.testing.assert_close(summary.mean_patterns[0, 0], previous)


def test_gpt2_has_its_known_heads(download):
    from cfinterp.tasks.repeat import RepeatedTokens

    model = download("gpt2")
    tokens = RepeatedTokens(50257, 101, n_max=50, start_token=50256).sample(8).inputs
    table = hooks.head_scores(model, tokens).set_index(["kind", "layer", "head"])["score"]
    assert set(table["induction"].nlargest(5).index) == {(5, 1), (5, 5), (6, 9), (7, 2), (7, 10)}
    assert table["previous_token"].idxmax() == (4, 11)
    # From TransformerLens 3.9's processed weights, W_E W_V W_O W_U.
    assert table["copying"][9].tolist()[:6] == pytest.approx(
        [0.99, -0.18, 0.98, 1, 0.25, -0.95], abs=0.01
    )
