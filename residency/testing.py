"""Checks for the tests of programs that use Residency. They need no GPU."""

from __future__ import annotations

import warnings
from numbers import Integral
from typing import Any

from residency.api.pipeline import Pipeline
from residency.core.copies import TINY_BYTES
from residency.core.crossings import Crossings
from residency.core.errors import HiddenCopyWarning, OptionError
from residency.core.spec import Spec
from residency.core.trees import leaves
from residency.core.units import counted
from residency.report.plan import crossing_list
from residency.report.text import paragraph, sections

__all__ = ["assert_crossings"]


def assert_crossings(pipeline: Pipeline, /, *args: Any, at_most: int, **kwargs: Any) -> Crossings:
    """Run a pipeline on the simulated device, and raise `AssertionError` if it crosses too often.

    Each line of a kernel that downloads counts as one more crossing, and so does each that uploads
    64 KiB or more at a time. "auto" runs as "streamed", since it would leave a test's small arrays
    on the CPU. If an argument is a `Spec`, only the plan is counted. It returns the crossings.
    """
    __tracebackhide__ = True
    if not isinstance(pipeline, Pipeline):
        raise OptionError(
            f"assert_crossings needs a pipeline, and got {pipeline!r}.\n"
            "Give the pipeline itself, and then its arguments."
        )
    if isinstance(at_most, bool) or not isinstance(at_most, Integral) or at_most < 0:
        raise OptionError(f"at_most={at_most!r} is not a count.\nGive a whole number from 0.")
    strategy = pipeline._options.strategy
    pipeline = pipeline.options(
        strategy="streamed" if strategy == "auto" else strategy,
        device="simulated",
        client=None,
        audit=True,
    )
    hidden = []
    if any(isinstance(leaf, Spec) for leaf in leaves((args, kwargs))):
        crossings = pipeline.plan(*args, **kwargs).crossings
    else:
        with warnings.catch_warnings(action="ignore", category=HiddenCopyWarning):
            run = pipeline.run(*args, **kwargs)
        assert run.audit is not None
        crossings = run.crossings
        hidden = [
            f"Hidden in {g.kernel} ({g.line}): {counted(g.copies, f'{g.direction}load')}."
            for g in run.audit.hidden
            if g.direction == "down" or g.nbytes >= TINY_BYTES * g.copies
        ]
    if (count := crossings.count + len(hidden)) > at_most:
        verdict = f"{pipeline._name} makes {counted(count, 'crossing')}, and at_most is {at_most}."
        raise AssertionError(sections(verdict, crossing_list(crossings), *map(paragraph, hidden)))
    return crossings
