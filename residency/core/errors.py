"""The library's own errors. Each message says what happened, why, and the fix."""

from collections.abc import Iterable
from contextvars import ContextVar
from difflib import get_close_matches

#: While a pipeline is traced, the errors that its function must not catch.
refusals: ContextVar[list[BaseException] | None] = ContextVar("refusals", default=None)


class ResidencyError(Exception):
    """The base of every error that the library itself raises."""


class OptionError(ResidencyError, ValueError, TypeError):
    """A kernel, pipeline or spec was given an unknown, malformed or contradictory option."""


class InputError(ResidencyError, TypeError):
    """An argument is a kind of array that a pipeline cannot take."""


class FileError(ResidencyError):
    """A file is missing, damaged or ambiguous, or a result cannot be written there."""


class TraceError(ResidencyError, TypeError):
    """A pipeline did something with a symbolic value that cannot be recorded."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        if (raised := refusals.get()) is not None:
            raised.append(self)


class PlanError(ResidencyError, ValueError):
    """The declared work has no valid plan: shapes disagree, or it fits no side."""


class KernelError(ResidencyError):
    """A kernel's result contradicts its declaration."""


class DeviceError(ResidencyError, RuntimeError):
    """The device is missing or was used wrongly."""


class OutOfMemoryError(DeviceError, MemoryError):
    """Work needs more device memory than the limit, or the card, allows."""


class ClusterError(ResidencyError, RuntimeError):
    """A cluster cannot take a run, or lost what the run needed."""


class VerificationError(ResidencyError):
    """Two ways of computing the same result disagree."""


class DeclarationError(KernelError, VerificationError):
    """A kernel's chunks do not give what it gives on the whole."""


class HiddenCopyWarning(RuntimeWarning):
    """An audited run made a copy over the link that its plan does not have."""


def choices(given: object, known: Iterable[str]) -> str:
    """A sentence that lists the valid words, after the nearest one if `given` looks like a typo."""
    words = list(known)
    nearest = get_close_matches(str(given).lower(), words, n=1)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}Choose from: {', '.join(words)}."
