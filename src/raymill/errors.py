"""The failures that reach users as one plain message."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class RaymillError(Exception):
    """A failure whose message is all that a user needs."""

    exit_code = 1


class InputError(RaymillError):
    """Bad config or data. The message names the key, or the file and record."""

    exit_code = 2


class Interrupted(RaymillError):
    """The run was asked to stop, and has saved a checkpoint."""


class Diverged(RaymillError):
    """Training has stopped giving finite numbers."""


class BadRecords(InputError):
    """Records that cannot be trained on. The message shows the first; `problems` has them all."""

    def __init__(self, problems: Sequence[str]) -> None:
        super().__init__(problems)
        self.problems = list(problems)

    def __str__(self) -> str:
        others = len(self.problems) - 1
        return self.problems[0] + (f" (and {others:,} more bad record{'s' * (others > 1)})" if others else "")


def status_of(error: BaseException) -> str:
    """What a run's summary says when this has ended it."""
    stopped = isinstance(error, Interrupted | KeyboardInterrupt)
    return "interrupted" if stopped else "diverged" if isinstance(error, Diverged) else "failed"


def refuse_newer(location: str, found: int, known: int) -> None:
    """Refuses a stored file whose format number is above the one that this release knows."""
    if found > known:
        raise InputError(f"{location} has format {found}; it needs a newer raymill")


@contextmanager
def blame(where: str, *causes: type[BaseException]) -> Iterator[None]:
    """Turns an `InputError`, or any of `causes`, into an `InputError` that starts with `where`."""
    caught: tuple[type[BaseException], ...] = (InputError, *causes)
    try:
        yield
    except caught as error:
        raise InputError(f"{where}: {error}") from error


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Around the imports of an optional dependency."""
    try:
        yield
    except ModuleNotFoundError as error:
        # With raymill installed, pip reads the extra from its metadata and fetches only what is missing.
        raise InputError(f"{error.name} is not installed; run: pip install 'raymill[{extra}]'") from error


def notify(text: str) -> None:
    """Tells the user something that does not end the command."""
    print(text, file=sys.stderr, flush=True)
