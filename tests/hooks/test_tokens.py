"""Every way of giving a text model its prompts yields the tokens that were meant."""

import warnings

import pandas as pd
import pytest
import torch

from cfinterp import InputError, hooks
from cfinterp.models import Adapter, load_pretrained
from cfinterp.models.prompts import padding_mask

CLEAN, CORRUPT = ["a b c", "c d e f c d", "i j k i"], ["a q c", "c d e p c d", "i o k i"]


@pytest.fixture(scope="module", params=["llama", "gpt2"])
def model(request, hugging_face_folder):
    return load_pretrained(str(hugging_face_folder(request.param)), "cpu")


FORMS = {
    "ids, right": lambda m, texts: m.to_tokens(texts, padding_side="right"),
    "ids, left": lambda m, texts: m.to_tokens(texts, padding_side="left"),
    "array": lambda m, texts: m.to_tokens(texts).numpy(),
    "encoding": lambda m, texts: m.tokenizer(
        texts, return_tensors="pt", padding=True, padding_side="left"
    ),
    "ragged encoding": lambda m, texts: m.tokenizer(texts),
    "lists": lambda m, texts: m.tokenizer(texts)["input_ids"],
    "series": lambda m, texts: pd.Series(texts, index=[7, 8, 9]),
}


@pytest.mark.filterwarnings("ignore:The metric does not clearly")
@pytest.mark.parametrize("form", FORMS)
def test_each_tool_gives_the_result_of_the_texts(model, form):
    def results(clean, corrupt):
        with hooks.steer(model, torch.arange(32.0), layer=0, positions=-2):
            steered = hooks.collect(model, clean, positions=-1)["resid_post", 1]
        return [
            *steered.flatten().tolist(),
            *hooks.head_scores(model, clean)[["score", "chance"]].to_numpy().flatten(),
            *hooks.describe_attention(model, clean).heads["value"],
            *hooks.ablation_sweep(model, clean, heads=[(0, 1)], mode="mean", reference=corrupt)[
                "effect"
            ],
            *hooks.patch(model, clean, corrupt, positions=[-2, -1], layers=[1])["value"],
            *hooks.path_patch(model, clean, corrupt, senders=[(0, 1)], receiver=(1, 0))["value"],
        ]

    found = results(FORMS[form](model, CLEAN), FORMS[form](model, CORRUPT))
    assert found == pytest.approx(results(CLEAN, CORRUPT), rel=1e-3, abs=1e-3)


def test_a_direct_call_steers_each_prompts_last_real_token(model):
    ids = model.to_tokens(CLEAN, padding_side="right")
    with hooks.steer(model, torch.arange(32.0), layer=0, positions=-1):
        alone = model(CLEAN[0])[0, -1]
        for logits in (
            model(ids),
            model(ids, attention_mask=(ids != 3).long()),
            model.run_with_cache(ids)[0],
            model(CLEAN, padding_side="right"),
        ):
            torch.testing.assert_close(logits[0, 3], alone, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(model(CLEAN[0])[0, -1], alone, atol=1e-2)


@pytest.mark.parametrize(
    ("ids", "real", "warns"),
    [
        ([[0, 5, 6], [0, 7, 8]], [[1, 1, 1], [1, 1, 1]], False),
        ([[0, 5, 0], [0, 7, 8]], [[1, 1, 0], [1, 1, 1]], True),
        ([[0, 0, 5], [0, 7, 8]], [[0, 1, 1], [1, 1, 1]], True),
        ([[0, 5, 6], [9, 7, 8]], [[0, 1, 1], [1, 1, 1]], True),
        ([[5, 0, 0], [7, 8, 0]], [[1, 1, 0], [1, 1, 1]], True),
        ([[5, 0, 6], [7, 8, 9]], [[1, 1, 1], [1, 1, 1]], False),
    ],
)
def test_a_pad_token_that_is_also_the_start_token(ids, real, warns):
    tokenizer = type("Tokenizer", (), {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert (
            padding_mask(type("Lens", (), {"tokenizer": tokenizer}), torch.tensor(ids))
            .long()
            .tolist()
            == real
        )
    assert bool(caught) == warns


def test_what_may_not_be_meant_is_said(model, tokens):
    left = model.to_tokens(CLEAN, padding_side="left")
    with pytest.warns(UserWarning, match="padded on the left"):
        hooks.collect(model, left, positions=1)
    with pytest.warns(UserWarning, match="adds another"):
        Adapter(model).as_batch("<s> a b")
    with hooks.ablate(model, [(0, 0)], mode="resample", reference=tokens):
        for call in (model, lambda part: hooks.predict(model, part)):
            with pytest.warns(UserWarning, match="only its first 3 are used"):
                call(tokens[3:])
        with pytest.raises(InputError, match="same length"):
            model(tokens[:, :5])
    for call, message in (
        (
            lambda: hooks.patch(model, ["a b c", "h i"], ["a b d", "h i j k"]),
            r"pair 1 has 3 and 5 tokens.*'k'",
        ),
        (lambda: hooks.patch(model, CLEAN, left), "padded differently"),
        (lambda: hooks.collect(model, left, positions=-5), "before the start"),
        (lambda: hooks.collect(model, {"text": CLEAN}), "input_ids"),
        (
            lambda: hooks.collect(model, {"input_ids": left, "token_type_ids": left}),
            "sentence pairs",
        ),
        (lambda: hooks.collect(model, set(CLEAN)), "not set"),
        (lambda: hooks.collect(model, ["a", None]), "list of texts"),
    ):
        with pytest.raises(InputError, match=message):
            call()
