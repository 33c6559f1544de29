"""Skipping a pipeline's function when it provably would record the same calls again.

That takes a function that is inert, arguments of the same kind, and kernels that are as they were.
A function is examined on its second call of a kind, so that one-off calls pay nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from residency.core.namespaces import is_on_device
from residency.introspection.closures import is_plain_value
from residency.introspection.purity import Guards, guards_of, hold
from residency.ir.calls import Body
from residency.ir.samples import Samples, remember
from residency.ops.functions import is_traced
from residency.trace.declaration import Declaration
from residency.trace.trace import Trace

#: A kind of call that has no replay: it is examined next time, or has been, and gets none.
_SEEN, _REFUSED = "seen", "refused"


class _Replay(NamedTuple):
    guards: Guards
    kernels: list[tuple[Declaration, Body]]
    trace: Trace
    """Without its arrays."""

    def holds(self) -> bool:
        return hold(self.guards) and all(k.still_gives(body) for k, body in self.kernels)


class Replays:
    """What is known of one function, by the kind of its arguments."""

    def __init__(self) -> None:
        self._known: dict[object, Any] = {}

    def trace(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        samples: Samples,
        anew: Callable[[], Trace],
    ) -> Trace:
        """What `trace` would give, without calling it if that can be spared."""
        kind, arrays = _kind_of((*args, *kwargs.values()))
        if kind is None:
            return anew()
        key = (kind, *kwargs)
        known = self._known.get(key)
        if type(known) is _Replay and known.holds():
            return known.trace.with_arguments(arrays, samples)
        if known is _REFUSED:
            return anew()
        if known is not _SEEN:
            remember(self._known, key, _SEEN)
            return anew()
        guards, trace = guards_of([fn], is_traced), anew()
        is_whole = trace.is_repeat and trace.may_be_skipped and len(trace.inputs) == len(arrays)
        if guards is not None and is_whole and hold(guards):
            self._known[key] = _replay(guards, trace)
        else:
            self._known[key] = _REFUSED
        return trace

    def forget(self) -> None:
        self._known.clear()


def _kind_of(given: Iterable[Any]) -> tuple[object, list[Any]]:
    """Equal for arguments that differ only in their arrays' contents, or None. And those arrays."""
    kind, arrays = list[object](), []
    for each in given:
        if type(each) is np.ndarray or is_on_device(each):
            kind.append((type(each), each.shape, each.dtype))
            arrays.append(each)
        elif is_plain_value(each):
            kind.append((type(each), repr(each)))
        else:
            return None, arrays
    return tuple(kind), arrays


def _replay(guards: Guards, trace: Trace) -> _Replay:
    calls = ((trace.recorded(number).callee, body) for number, body in trace.bodies.items())
    kernels = [(callee, body) for callee, body in calls if isinstance(callee, Declaration)]
    bare = trace.with_arguments((), Samples(lambda *_: None, fresh=False))
    bare.on_host, bare.on_device = {}, {}
    return _Replay(guards, kernels, bare)
