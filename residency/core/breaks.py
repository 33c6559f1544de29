"""A graph break: a point where Python needed real data."""

from dataclasses import dataclass

from residency.core.units import format_bytes


@dataclass(frozen=True, slots=True, repr=False)
class Break:
    line: str
    """The file and line of the user's code."""
    cause: str
    nbytes: int
    """The size of what Python was given."""
    remedy: str

    def __repr__(self) -> str:
        return f"{self.line}: {self.cause} ({format_bytes(self.nbytes)}). {self.remedy}"
