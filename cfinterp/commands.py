"""What every command shares: a failure is one message and an exit status, not a traceback."""

import contextlib
import io
import sys
import warnings
from collections.abc import Iterator

import torch

from cfinterp.errors import DivergenceError, InputError

__all__ = ["announce", "command"]


@contextlib.contextmanager
def command(interrupted: str = "Interrupted.") -> Iterator[None]:
    """Exit with 2 on bad input, 1 on a failure that the user can mend, and 130 on Ctrl-C.

    Args:
        interrupted: What to print after Ctrl-C.

    Returns:
        A context manager to put around a command's work.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # not every terminal has θ
        sys.stdout.reconfigure(errors="replace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *_, **__: print(f"warning: {text}", file=sys.stderr)
            yield
    except (InputError, DivergenceError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except (MemoryError, RuntimeError) as error:
        exhausted = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not (exhausted or "DefaultCPUAllocator" in str(error)):  # which has no class of its own
            raise
        sys.exit("error: Out of memory. Use a smaller model, batch or sample.")
    except KeyboardInterrupt as stop:
        print(f"\n{interrupted}", *getattr(stop, "__notes__", ()), file=sys.stderr)
        sys.exit(130)


def announce(text: str) -> None:
    """Say on standard error what a command is busy with.

    Args:
        text: The stage that starts now, such as "Evaluating".
    """
    print(f"{text} ...", file=sys.stderr, flush=True)


working = announce
"""Its former name, for programs that import it."""
