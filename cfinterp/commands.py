"""What every command shares: a failure is one message and an exit status, not a traceback."""

import contextlib
import io
import sys
import warnings
from collections.abc import Iterator

import torch

from cfinterp.errors import DivergenceError, InputError


@contextlib.contextmanager
def command(interrupted: str = "Interrupted.") -> Iterator[None]:
    """Exit with 2 on bad input, 1 on a failure that the user can mend, and 130 on Ctrl-C."""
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
    except KeyboardInterrupt:
        print(f"\n{interrupted}", file=sys.stderr)
        sys.exit(130)


def working(text: str) -> None:
    """Say what a command is busy with."""
    print(f"{text} ...", file=sys.stderr, flush=True)
