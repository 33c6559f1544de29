"""Why Python asks for real data, and what would keep the work on the device."""

from __future__ import annotations

from types import FrameType
from typing import NamedTuple

from residency.core.lines import is_in_package, is_installed
from residency.ir.nodes import Operation

_DROP_INS = ("fft", "ndimage", "signal", "special")


class Cause(NamedTuple):
    what: str
    remedy: str


TRUTH = Cause(
    "a truth test (if, while, and, or)",
    "To choose between values, use np.where. A test of convergence needs its break.",
)
STILL_LENT = Cause(
    "a write that a real array must see too",
    "Make that array with np.array, which copies, or delete it first.",
)
IN_REAL_ARRAY = Cause(
    "storing in a real array",
    "Make that array symbolic: import residency.numpy as np, or make it with np.zeros_like.",
)


HANDLED = Cause(
    "a call whose error the function may catch",
    "Move the try outside the pipeline, unless its handler is for this call.",
)


def number(use: str) -> Cause:
    return Cause(use, "Compute with the value as it is, or return it.")


def real_array(use: str) -> Cause:
    return Cause(
        f"{use}, which needs a real array",
        "Wrap that part as a kernel, with @rs.kernel, so that it can be a step of the plan.",
    )


def unknown(wanted: str, culprit: Operation) -> Cause:
    remedy = "Nothing comes down for it, but the work so far cannot share a stage with the rest."
    if culprit.traits.is_kernel:
        remedy = f"Declare what it returns, for example returns=rs.{culprit.outputs[0].spec!r}."
    if culprit.traits.is_kernel and culprit.traits.dynamic:
        remedy = "Give every length in its returns=, or pass the value to a kernel that reads it."
    return Cause(
        f"{wanted}, which is not known until {culprit.name} has run ({culprit.source})", remedy
    )


def conversion(frame: FrameType | None) -> Cause:
    """That of `np.asarray` in this frame: the library's function that the user's code called."""
    called = None
    while frame is not None and is_installed(frame.f_code.co_filename):
        if is_in_package(frame.f_code.co_filename) and called:
            break
        called, frame = frame, frame.f_back
    parts = str(called.f_globals.get("__name__")).split(".") if called else ["numpy"]
    if called is None or parts[0] in ("numpy", "residency"):
        return Cause(
            "conversion to a NumPy array",
            "Use import residency.numpy as np, whose arrays are symbolic.",
        )
    public = [part for part in parts[:2] if not part.startswith("_")]
    # The function's own name is lost behind a decorator.
    known = (getattr(x, "__name__", "") for x in (called.f_locals.get(k) for k in ("func", "fun")))
    cause = real_array(f"{'.'.join(public)}.{next(filter(None, known), called.f_code.co_name)}")
    if public[0] == "scipy" and public[-1] in _DROP_INS:
        return cause._replace(remedy=f"Use from residency import {public[-1]}.")
    if public[0] == "xarray":
        return cause._replace(remedy="Use xarray's own method, or call the function on a.data.")
    return cause
