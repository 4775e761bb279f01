"""The run-time checker for tensor shapes, which conftest.py installs over the package."""

from beartype import BeartypeConf, beartype


def check(function):
    """Check a function only if it has shapes, so the package's own messages for options show."""
    if "jaxtyping" not in repr(getattr(function, "__annotations__", "")):
        return function
    return beartype(function, conf=BeartypeConf(is_pep484_tower=True))
