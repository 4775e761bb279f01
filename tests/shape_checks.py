"""Checks the package's tensor shapes at run time. conftest.py installs it."""

import collections
import functools
import inspect

import jaxtyping
from beartype import BeartypeConf, beartype

CHECKED_CALLS = 30
"""How often one test checks each function. In a sweep, further checks cost a third of the time."""
calls = collections.Counter()
_jaxtyped = functools.partial(
    jaxtyping.jaxtyped, typechecker=beartype(conf=BeartypeConf(is_pep484_tower=True))
)


def check(target):
    """Check a function only if it has shapes, so the package's own messages for options show."""
    function = target.__init__ if inspect.isclass(target) else target
    if "jaxtyping" not in repr(getattr(function, "__annotations__", "")):
        return target
    if inspect.isclass(target):
        return _jaxtyped(target)
    checked = functools.cache(lambda: _jaxtyped(function))

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        if jaxtyping.config.jaxtyping_disable:
            return function(*args, **kwargs)
        calls[function.__code__] += 1
        due = calls[function.__code__] <= CHECKED_CALLS
        return (checked() if due else function)(*args, **kwargs)

    return wrapper


def install():
    """jaxtyping's import hook decorates everything with `jaxtyping.jaxtyped`, so replace that."""

    def jaxtyped(*target, typechecker=None):
        return check(*target) if target else check

    jaxtyping.jaxtyped = jaxtyped
    jaxtyping.install_import_hook("cfinterp", None)
