"""metrics.csv: a row per step."""

import csv
import time
from collections.abc import Mapping, Sequence

import numpy as np

from raymill import storage
from raymill.errors import blame

COLUMNS = ("step", "train_loss", "val_loss", "epoch", "lr", "grad_norm", "examples", "tokens", "seconds")
_UPLOAD_SECONDS = 30


def _cell(value: float | None) -> str:
    return "" if value is None else str(value) if isinstance(value, int) else f"{value:.9g}"


class MetricsLog:
    """The last row stays open, since an evaluation may add to it. All values are numbers, so none needs quoting."""

    def __init__(self, location: str, earlier: bytes = b"") -> None:
        self._location = location
        header, *self._lines = earlier.decode().splitlines() or [",".join(COLUMNS)]
        self._columns = header.split(",")
        self._written: int | None = None  # lines in the file, while they can be appended to
        self._uploaded = 0.0

    def add(self, rows: Sequence[Mapping[str, float]]) -> None:
        for row in rows:
            self._widen(row)
            self._lines.append(",".join(_cell(row.get(column)) for column in self._columns))

    def amend_last(self, values: Mapping[str, float]) -> None:
        self._widen(values)
        cells = zip(self._columns, self._lines[-1].split(","), strict=True)
        self._lines[-1] = ",".join(_cell(values[column]) if column in values else cell for column, cell in cells)
        if self._written == len(self._lines):
            self._written = None

    def _widen(self, row: Mapping[str, float]) -> None:
        if new := [column for column in row if column not in self._columns]:
            self._columns += new
            self._lines = [line + "," * len(new) for line in self._lines]
            self._written = None

    def content(self) -> bytes:
        return "\n".join([",".join(self._columns), *self._lines, ""]).encode()

    def write(self, now: bool = False) -> None:
        if storage.is_remote(self._location):
            if now or time.monotonic() > self._uploaded + _UPLOAD_SECONDS:
                storage.write_bytes(self._location, self.content())
                self._uploaded = time.monotonic()
        elif self._written is None:
            storage.write_bytes(self._location, self.content())
        else:
            with open(self._location, "a", newline="") as file:
                file.writelines(f"{line}\n" for line in self._lines[self._written :])
        self._written = len(self._lines)


def read_columns(location: str) -> dict[str, np.ndarray]:
    """An empty cell is NaN. A last line that a running or killed run has not finished is left out."""
    text = storage.read_bytes(location).decode() if storage.exists(location) else ""
    header, *lines = csv.reader(text[: text.rfind("\n") + 1].splitlines() or ["step,train_loss"])
    with blame(location, ValueError):
        values = np.array([[float(cell or "nan") for cell in line] for line in lines]).reshape(-1, len(header))
    return dict(zip(header, values.T, strict=True))
