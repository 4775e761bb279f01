"""The errors that cfinterp raises on purpose, and the checks that most modules share."""

import difflib
from collections.abc import Iterable

__all__ = ["DivergenceError", "InputError", "require", "require_choice"]


class InputError(ValueError):
    """Input that cannot be used. The message names the cause and the remedy."""


class NotASum(InputError):
    """The model's residual stream is no plain sum, so that it has no edges."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            "Edge circuits need a residual stream that is a plain sum of the embedding, the heads "
            f"and the MLPs, and {reason}. `hooks.patch` and `hooks.path_patch` do not."
        )


class DivergenceError(RuntimeError):
    """Training stopped because the loss blew up. The last good checkpoint is kept."""


def require(condition: object, message: str) -> None:
    """Raise `InputError(message)` unless `condition` holds.

    Args:
        condition: Anything with a truth value.
        message: The cause and the remedy.
    """
    if not condition:
        raise InputError(message)


def unknown(what: str, name: object, choices: Iterable[object], hint: str = "") -> InputError:
    """The error for a name that is not among `choices`, with the nearest one suggested."""
    names = [str(choice) for choice in choices]
    close = difflib.get_close_matches(str(name), names, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    listed = ", ".join(names) or "none"
    return InputError(f"Unknown {what} {name!r}.{guess} Choices: {listed}. {hint}".strip())


def require_choice(what: str, name: object, choices: Iterable[object], hint: str = "") -> None:
    """Raise an `InputError` that suggests the nearest choice, unless `name` is among `choices`.

    Args:
        what: The kind of thing, such as "site".
        name: What was asked for.
        choices: What there is.
        hint: A further sentence for the message.
    """
    listed = list(choices)
    if name not in listed:
        raise unknown(what, name, listed, hint)
