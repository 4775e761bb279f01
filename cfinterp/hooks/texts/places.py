"""Finding a named position in each text of a pair."""

import re
import unicodedata
from typing import Any, NamedTuple

from cfinterp.errors import InputError, require
from cfinterp.hooks.texts.tokens import Span, last_tokens, shown

Place = int | str | tuple[str, int]
"""A token's index, a word, or a word and which of its occurrences is meant."""

_UNSPACED = ("THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
"""Besides the wide scripts of East Asia, those in which words meet without a space."""
_TIE = re.compile(r"\w[-'\u2019\u200c\u200d]\w|\d[.,:]\d")


def is_place(given: Any) -> bool:
    """Whether this is one `Place`, and not a list of them."""
    if isinstance(given, tuple):
        return len(given) == 2 and isinstance(given[0], str) and isinstance(given[1], int)
    return isinstance(given, str | int) and not isinstance(given, bool)


class Text(NamedTuple):
    """One prompt, with its tokens and what a message calls it."""

    tokenizer: Any
    text: str
    tokens: list[int]
    row: str

    def position(self, name: str, place: Any) -> int:
        """The token that `place` means in this text."""
        require(
            is_place(place),
            f"{self.row}: give the position {name!r} as an index, a word or (word, occurrence), "
            f"not {place!r}.",
        )
        if not isinstance(place, int):
            return self._token(self._span(name, place))
        if not -len(self.tokens) <= place < len(self.tokens):
            raise InputError(
                f"{self.row} has no position {place} for {name!r}: its tokens are "
                f"{shown(self.tokenizer, self.tokens)}."
            )
        return place % len(self.tokens)

    def counterpart(self, clean: "Text", name: str, place: Place) -> int:
        """The token of this corrupt text that answers to `place` in the clean one.

        A word that both texts have equally often is found in each. Otherwise the corruption has
        replaced or added it, and the position is that of the word in its place.
        """
        if isinstance(place, int):
            return self.position(name, place)
        word = place if isinstance(place, str) else place[0]
        own, theirs = _occurrences(self.text, word), _occurrences(clean.text, word)
        if len(own) == len(theirs):
            return self.position(name, place)
        span = clean._span(name, place)
        ends, their_ends = _word_ends(self.text), _word_ends(clean.text)
        if len(ends) == len(their_ends):  # word for word
            beside = dict(zip(their_ends, ends, strict=True))
            if _nested({end for _, end in own}, {beside[end] for _, end in theirs}):
                return self._token((0, beside[span[1]]))
        if len(self.tokens) == len(clean.tokens) and _nested(  # token for token
            set(map(self._token, own)), set(map(clean._token, theirs))
        ):
            return clean._token(span)
        raise InputError(
            f"{self.row}: the position {name!r} is {place!r}, which occurs {len(theirs)} times in "
            f"{clean.text!r} and {len(own)} times in {self.text!r}, and no word there plainly takes "
            "its place. Say where it is in corrupt_positions."
        )

    def _span(self, name: str, place: str | tuple[str, int]) -> Span:
        word, which = (place, -1) if isinstance(place, str) else place
        found = _occurrences(self.text, word)
        require(
            -len(found) <= which < len(found),
            f"{self.row}: the position {name!r} is {place!r}, and that word occurs {len(found)} "
            f"times in {self.text!r}.",
        )
        return found[which]

    def _token(self, span: Span) -> int:
        return last_tokens(self.tokenizer, self.text, self.tokens, {"": [span]})[""][0]


def _nested(one: set[int], other: set[int]) -> bool:
    """Whether a word's places in one text are among those in the other, so that it has not moved."""
    return one <= other or other <= one


def _occurrences(text: str, word: str) -> list[Span]:
    """Where the text has the word whole, with its accents composed or not."""
    word = word.strip()
    forms = dict.fromkeys([word, *(unicodedata.normalize(form, word) for form in ("NFC", "NFD"))])
    found = re.finditer(f"(?=({'|'.join(map(re.escape, forms))}))", text)
    spans = [match.span(1) for match in found if word]
    whole = [span for span in spans if not any(_inside_word(text, edge) for edge in span)]
    return [span for span in whole if not _in_compound(text, *span)] or whole


def _in_compound(text: str, start: int, end: int) -> bool:
    """Whether a mark ties this span to a longer word, as in can't, 3.5 or Anne-Marie."""
    before, after = text[max(start - 2, 0) : start + 1], text[end - 1 : end + 2]
    if re.match(r"['\u2019]s\b", text[end : end + 3]):  # Ann's is an occurrence of Ann
        after = ""
    return any(_TIE.fullmatch(each) for each in (before, after))


def _inside_word(text: str, at: int) -> bool:
    """Whether the characters before and after `at` are known to belong to one word."""
    if not 0 < at < len(text):
        return False
    return unicodedata.category(text[at])[0] == "M" or all(
        (unicodedata.category(each)[0] in "LMN" or each == "_")
        and unicodedata.east_asian_width(each) not in ("W", "H")
        and not unicodedata.name(each, "").startswith(_UNSPACED)
        for each in text[at - 1 : at + 1]
    )


def _word_ends(text: str) -> list[int]:
    """Where each word or mark ends."""
    ends = range(1, len(text) + 1)
    return [end for end in ends if not text[end - 1].isspace() and not _inside_word(text, end)]
