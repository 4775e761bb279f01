"""Reading a JSON file field by field, so that every error names the file and the field."""

import json
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cfinterp.errors import InputError
from cfinterp.files import read_text
from cfinterp.options import checked


@dataclass(frozen=True)
class Field:
    """A value in a JSON file, and where it stands."""

    value: Any
    file: Path
    where: str = ""

    @classmethod
    def read(cls, file: Path) -> "Field":
        """A whole file."""
        text = read_text(file, 2**22)
        try:
            return cls(json.loads(text), file)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{file}, line {error.lineno}: not valid JSON ({error.msg})."
            ) from None
        except RecursionError:
            raise InputError(f"{file} is nested too deeply to be a config.") from None

    def error(self, text: object) -> InputError:
        """An error about this field."""
        return InputError(f"{self.file}{', ' if self.where else ''}{self.where}: {text}")

    def as_a(self, kind: type) -> Any:
        """The value, which must be of this kind."""
        try:
            return checked(self.value, kind)
        except InputError as error:
            raise self.error(error) from None

    def between(self, low: int, high: int) -> int:
        """The value, which must be a whole number in this range."""
        if not low <= self.as_a(int) <= high:
            raise self.error(f"must be from {low} to {high:,}, not {self.value}.")
        return int(self.value)

    def find(self, *spellings: str) -> "Field | None":
        """The member of this object that has one of these names."""
        for name in spellings:
            if self.as_a(dict).get(name) is not None:
                return Field(self.value[name], self.file, f"{self.where}.{name}".lstrip("."))
        return None

    def need(self, *spellings: str) -> "Field":
        """As `find`, for a member that is required."""
        found = self.find(*spellings)
        if found is None:
            present = (
                ", ".join([k for k, v in self.value.items() if v is not None][:8]) or "nothing"
            )
            raise self.error(f"add the field {' or '.join(spellings)}. It has: {present}.")
        return found

    def entries(self, keyed: bool = False) -> list["Field"]:
        """A list's entries; if `keyed`, an object's values will do too."""
        values = self.value.values() if keyed and isinstance(self.value, dict) else self.as_a(list)
        if not values:
            raise self.error("is empty; give at least one entry.")
        return [Field(v, self.file, f"{self.where}[{i}]") for i, v in enumerate(values)]

    def expect(self, *names: str) -> None:
        """Warn of members that nothing reads, which are mostly misspellings."""
        for name in sorted(set(self.as_a(dict)) - set(names)):
            text = f"{name} is ignored. Known fields: {', '.join(names)}."
            warnings.warn(str(self.error(text)), stacklevel=2)
