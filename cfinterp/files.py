"""Reading users' text files, and writing files that are never seen half-written."""

import io
import json
import math
import os
import threading
import time
from pathlib import Path
from typing import Any

import pandas as pd
import safetensors
import webencodings
from torch import Tensor

from cfinterp.errors import InputError, require

__all__ = ["read_text", "write_atomic"]


def check_file(path: Path, max_bytes: int) -> None:
    """Refuse a file that is missing, or too large, before any of it is read."""
    require(path.is_file(), f"{path} is not a file. Check the path.")
    size = path.stat().st_size
    require(
        size <= max_bytes,
        f"{path} takes {size / 2**20:,.1f} MiB and the limit is {max_bytes / 2**20:,.0f} MiB. "
        "Give a part of it.",
    )


def read_text(path: Path, max_bytes: int) -> str:
    """Read a text file as people save it.

    Args:
        path: A file in UTF-8, or in UTF-16 with a byte-order mark.
        max_bytes: A larger file is refused unread.

    Returns:
        Its text, with every kind of line ending as a line feed.
    """
    check_file(path, max_bytes)
    try:
        return io.StringIO(
            webencodings.decode(path.read_bytes(), "utf-8", "strict")[0], None
        ).read()
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None


def read_tensors(path: str | Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A safetensors file's tensors and metadata. They are copies, which do not map the file."""
    with safetensors.safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        return tensors, file.metadata() or {}


def write_atomic(path: Path, content: str | bytes) -> None:
    """Write a file that is never seen half-written: beside its place first, then renamed into it.

    Args:
        path: The file. Its folder is made if it is missing.
        content: Text, which is written as UTF-8, or bytes.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}-{threading.get_ident()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        rename(partial, path)
    except OSError as error:  # a full disk's error names no file, and others name the partial one
        raise OSError(
            error.errno, f"{error.strerror}, so this was not written", str(path)
        ) from None
    finally:
        partial.unlink(missing_ok=True)


def rename(source: Path, target: Path) -> None:
    """Move a file over another. Windows refuses while a reader has the target open, so wait."""
    for seconds in (0.01, 0.05, 0.25):
        try:
            source.replace(target)
            return
        except PermissionError:
            time.sleep(seconds)
    source.replace(target)


def write_json(path: Path, content: Any) -> None:
    """Write strict JSON: an undefined figure becomes null."""
    write_atomic(path, json.dumps(_plain(content), indent=2, ensure_ascii=False) + "\n")


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Write a table in which no text can run as a spreadsheet's formula."""
    texts = {
        name: table[name].map(_inert) for name in table.select_dtypes(exclude=["number", "bool"])
    }
    write_atomic(path, table.assign(**texts).rename(columns=_inert).to_csv(index=False))


def _inert(value: Any) -> Any:
    risky = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if risky else value


def _plain(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        return _plain(value._asdict())
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, pd.DataFrame):
        return _plain(value.to_dict("records"))
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if value is pd.NA:
        return None
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, Path | pd.Timestamp) else value
