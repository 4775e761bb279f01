"""One vector for each word of a text model's input, pooled over the word's pieces."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from cfinterp.activations import Activations
from cfinterp.errors import require
from cfinterp.hooks.core.collection import collect
from cfinterp.models import Adapter
from cfinterp.models.seam.lens import Lens

MAX_BYTES = 2**33
SENTENCES_A_PASS = 64


def word_vectors(model: Lens, sentences: Sequence[Sequence[str]]) -> Activations:
    """Collect the residual stream at each word, as the mean over the word's pieces.

    A sentence is its words joined by spaces, with the tokenizer's special tokens. A causal model
    also gets its start token, so that no word is the first token.

    Args:
        model: A TransformerLens model with a tokenizer.
        sentences: Each sentence as a list of words.

    Returns:
        [words, d_model] for the embedding, at ("resid_pre", 0), and after each layer, at
        ("resid_post", layer). The words of all sentences follow each other, and `probes.fit`
        takes the result as it is.
    """
    adapter = Adapter(model)
    require(getattr(model, "tokenizer", None) is not None, "Give a model that has a tokenizer.")
    require(
        len(sentences) and all(len(each) and not isinstance(each, str) for each in sentences),
        'Give each sentence as a list of words, like [["A", "cat", "."]].',
    )
    keys = [("resid_pre", 0), *(("resid_post", layer) for layer in range(adapter.n_layers))]
    *starts, words = np.cumsum([0, *map(len, sentences)]).tolist()
    require(
        4 * len(keys) * words * adapter.d_model <= MAX_BYTES,
        f"The vectors of {words:,} words would take over 8 GiB. Give fewer sentences.",
    )
    encoded = [_pieces(adapter, *each) for each in zip(sentences, starts, strict=True)]
    encoded.sort(key=lambda each: len(each[0]))
    sums = torch.zeros(len(keys), words, adapter.d_model, device=adapter.device)
    pad = torch.nn.utils.rnn.pad_sequence
    for first in range(0, len(encoded), SENTENCES_A_PASS):
        ids, owners = zip(*encoded[first : first + SENTENCES_A_PASS], strict=True)
        mask = pad([torch.ones_like(row) for row in ids], batch_first=True)
        tokens = pad(list(ids), batch_first=True)
        found = collect(model, tokens, ["resid_pre", "resid_post"], attention_mask=mask)
        owner = pad(list(owners), batch_first=True, padding_value=-1).to(adapter.device)
        for total, key in zip(sums, keys, strict=True):
            total.index_add_(0, owner[owner >= 0], found[key][owner >= 0].float())
    counts = (torch.cat([owners for _, owners in encoded]) + 1).bincount()[1:].to(adapter.device)
    means = dict(zip(keys, sums.div_(counts[:, None]), strict=True))
    return Activations(means, counts > 0, "words")


def _pieces(
    adapter: Adapter, sentence: Sequence[str], first_word: int
) -> tuple[Int[Tensor, " pos"], Int[Tensor, " pos"]]:
    """A sentence's token ids, and the number of the word that each belongs to; -1 for none."""
    tokenizer = adapter.lens.tokenizer
    # A tokenizer may drop a word whole, such as one of control characters.
    words = [word if tokenizer.tokenize(word) else tokenizer.unk_token or "?" for word in sentence]
    encoded = tokenizer(
        " ".join(words), return_offsets_mapping=True, return_special_tokens_mask=True
    )
    ends = np.cumsum([len(word) + 1 for word in words]) - 1
    ids = list(encoded["input_ids"])
    owners = [
        -1 if special else first_word + int(np.searchsorted(ends, stop))
        for (_, stop), special in zip(
            encoded["offset_mapping"], encoded["special_tokens_mask"], strict=True
        )
    ]
    if adapter.is_causal and owners[0] >= 0 and tokenizer.bos_token_id is not None:
        ids, owners = [tokenizer.bos_token_id, *ids], [-1, *owners]
    opening = " ".join(words[:6])
    require(
        len(ids) <= adapter.n_ctx,
        f'The sentence "{opening} ..." has {len(ids)} tokens and the model takes {adapter.n_ctx}. '
        "Split it.",
    )
    require(
        len(set(owners) - {-1}) == len(words),
        f'This tokenizer joins words in "{opening} ...", so they cannot be told apart. Remove it.',
    )
    return torch.tensor(ids), torch.tensor(owners)
