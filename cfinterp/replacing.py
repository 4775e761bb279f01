"""Replacing several files of a folder at once. Whenever the process dies, all are old or all new."""

import contextlib
import errno
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock

from cfinterp.errors import InputError
from cfinterp.files import rename, write_atomic, write_json

ABSENT = ".absent.json"
"""In each version of the files, the names that only the other version has."""


@dataclass(frozen=True)
class Replacement:
    """The hidden folder in which new files wait, and the steps that put them in place.

    Each file is first turned into a link through `view`, which points to the old files. One rename
    then points `view` to the new ones, and they are moved over the links. A program that reads the
    folder meanwhile, or after a kill, sees one whole version. Where links cannot be made, as is
    usual on Windows, the new folder is itself renamed to `view`, and `settle` finishes the job.

    Attributes:
        folder: The folder whose files are replaced. Files that are not named are left alone.
        name: The name of the hidden folder.
        lock: The name of the file that keeps a second writer out.
    """

    folder: Path
    name: str
    lock: str

    @property
    def staging(self) -> Path:
        """Where to write the new files, while the folder is locked."""
        return self.folder / self.name / "new"

    @property
    def _view(self) -> Path:
        return self.folder / self.name / "view"

    @contextlib.contextmanager
    def locked(self, refusal: str, timeout: float = 0) -> Iterator[None]:
        """Keep other writers out. The system frees the lock if this process is killed."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(self.folder / self.lock).acquire(timeout)
        except filelock.Timeout:
            raise InputError(refusal) from None
        with held:
            self.settle()
            try:
                yield
            finally:
                self.settle()

    def commit(self, earlier: Iterable[Path]) -> None:
        """Put the staged files in place, and delete those of `earlier` that they do not replace."""
        new = _files_in(self.staging)
        gone = sorted({path.relative_to(self.folder).as_posix() for path in earlier} - set(new))
        for path in filter(Path.exists, (self.folder / name for name in new + gone)):
            try:
                rename(path, path)  # this changes nothing, but Windows refuses it for an open file
            except PermissionError:
                raise InputError(
                    f"{path} cannot be replaced, perhaps because another program has it open, so "
                    f"{self.folder} is left as it was. Close the file and try again."
                ) from None
        write_json(self.staging / ABSENT, gone)
        try:
            self._view_the_old(new + gone)
        except OSError:
            rename(self.staging, self._view)
        else:
            for name in new + gone:
                path = self.folder / name
                self._link(
                    path,
                    os.path.relpath(
                        self._view.parent.resolve() / "view" / name, path.parent.resolve()
                    ),
                )
            self._link(self._view, self.staging.name)
        self.settle()

    def settle(self) -> None:
        """Make the version in view the folder's own files, and discard the other."""
        if (self._view / ABSENT).exists():
            for name in _files_in(self._view):
                source, target = self._view / name, self.folder / name
                target.parent.mkdir(exist_ok=True)
                try:
                    rename(source, target)
                except OSError as error:
                    if error.errno != errno.EXDEV:  # a folder within may link to another disk
                        raise
                    write_atomic(target, source.read_bytes())
            for name in json.loads((self._view / ABSENT).read_bytes()):
                (self.folder / name).unlink(missing_ok=True)
            (self._view / ABSENT).unlink()
        shutil.rmtree(self.folder / self.name, ignore_errors=True)

    def settle_for_reading(self) -> None:
        """Finish a replacement that was interrupted on a system without links."""
        if self._view.is_dir() and not self._view.is_symlink():
            with self.locked(f"Another process is replacing {self.folder}. Try again.", 10):
                pass

    def _view_the_old(self, names: list[str]) -> None:
        old, absent = self._view.with_name("old"), []
        for name in names:
            if (self.folder / name).exists():
                (old / name).parent.mkdir(parents=True, exist_ok=True)
                os.link((self.folder / name).resolve(), old / name)
            else:
                absent.append(name)
        write_json(old / ABSENT, absent)
        self._link(self._view, old.name)

    def _link(self, path: Path, target: str) -> None:
        link = self._view.with_name("link")
        link.symlink_to(target, target_is_directory=path == self._view)
        path.parent.mkdir(exist_ok=True)
        rename(link, path)


def _files_in(folder: Path) -> list[str]:
    """The files of a folder and of the folders in it, apart from hidden ones."""
    paths = [*folder.glob("[!.]*"), *folder.glob("*/[!.]*")]
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())
