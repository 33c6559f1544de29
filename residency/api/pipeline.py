"""Pipelines: functions that call kernels, and run as plans."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import operator
import types
from collections.abc import Callable, Iterable
from typing import Any, Unpack, overload

from residency.api.batches import windows
from residency.api.breakeven import breakeven
from residency.api.compare import compare
from residency.api.items import ItemReader
from residency.api.mapping import Results
from residency.api.outputs import Out, run_into
from residency.api.running import for_the_caller, plan_of
from residency.api.verify import verify
from residency.core.context import active
from residency.core.errors import OptionError, TraceError, choices
from residency.core.locks import releasing_locks
from residency.core.progress import Bar
from residency.distributed.cluster import Cluster
from residency.distributed.lazy import lazily
from residency.executor.call import Call
from residency.executor.options import Options, PipelineOptions
from residency.introspection.state import StateCache
from residency.report.breakeven import Breakeven
from residency.report.comparison import Comparison
from residency.report.plan import Plan
from residency.report.run import Run
from residency.trace.options import function_name, signature_of


@overload
def pipeline(fn: Callable[..., Any], /, **options: Unpack[PipelineOptions]) -> Pipeline: ...
@overload
def pipeline(**options: Unpack[PipelineOptions]) -> Callable[[Callable[..., Any]], Pipeline]: ...
def pipeline(fn: Callable[..., Any] | None = None, /, **options: Unpack[PipelineOptions]) -> Any:
    """Declare a function that calls kernels as a pipeline.

    Args:
        strategy: "auto", "naive", "resident", "streamed", "cpu" or "unified".
        device: "auto", "cuda", "cuda:N" or "simulated".
        chunk_bytes: The size of a chunk of the largest cut input, such as "32MiB". By default
            the planner chooses.
        memory_limit: The device bytes that a run may hold, such as "2GiB". By default, most of
            what is free.
        host_limit: The host bytes that a run may hold in whole arrays. Intermediates beyond it go
            to scratch. By default, most of what is free.
        scratch: The folder for those. By default, the temporary one.
        progress: True for a progress bar, or "auto" for one on long runs in a terminal.
        output: "host", or "device" to leave results on the GPU.
        client: A `distributed.Client`, to share the work out over its cluster.
        mutates: The names of the parameters whose in-place changes are written back to the
            caller's arrays, or True for all.
        strict: True makes a graph break a `TraceError`.
        overwrite: True lets `run` write to a path that exists.
        fuse: False to launch each elementwise operation by itself.
        profile: False for `run` and `compare` to record no timeline.
        audit: True to hold each run against the copies that really happen, and warn of others.
        prefetch: False for "unified" to leave all pages to move on demand.
        rtol, atol: The tolerances of `verify`.
    """
    checked = Options().updated(options)
    return functools.partial(pipeline, **options) if fn is None else Pipeline(fn, checked)


class Pipeline:
    """A declared pipeline. Its methods take the function's own arguments."""

    def __init__(self, fn: Callable[..., Any], options: Options) -> None:
        if not callable(fn):
            raise OptionError(
                f"rs.pipeline needs a function, and got {fn!r}.\n"
                'Give options by name, as in @rs.pipeline(strategy="streamed").'
            )
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._options = fn, options
        self._named: dict[int, list[str]] = {}
        self._state_cache = StateCache()
        self._name = function_name(fn)
        self._parameters = list(signature_of(fn).parameters.values())
        known = [parameter.name for parameter in self._parameters]
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters)
        for name in () if isinstance(options.mutates, bool) or takes_any else options.mutates:
            if name not in known:
                raise OptionError(
                    f"{self._name}'s mutates names {name!r}, which is not one of its parameters.\n"
                    f"{choices(name, known)}"
                )

    @releasing_locks
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """The result, which is lazy if an argument is a Dask array.

        Inside another pipeline or a kernel, this is a plain call of the function.
        """
        if active.get() is not None:
            return self._fn(*args, **kwargs)
        call = self._call("", args, kwargs)
        return lazily(call) if call.is_lazy else for_the_caller(call).result

    @releasing_locks
    def run(self, /, *args: Any, **kwargs: Any) -> Run:
        """The result, with the run's observed crossings, its time, its profile and its plan.

        The keyword `out` gives arrays or paths to write the results to, nested like them.
        `progress` and `overwrite` set those options, unless the function could take them.
        """
        out = kwargs.pop("out", None)
        is_ours = kwargs and all(p.kind is not p.VAR_KEYWORD for p in self._parameters)
        pipeline = self._with_keywords(kwargs, "progress", "overwrite") if is_ours else self
        call = pipeline._call("run", args, kwargs)
        call.options = call.options.profiled()
        if out is None:
            return for_the_caller(call)
        if call.options.output == "device":
            raise OptionError(
                'output="device" leaves the results on the device, and out is on the host.\n'
                "Use one of the two."
            )
        layout = Out(out, overwrite=call.options.overwrite)
        return run_into(call, layout, layout.files)

    @releasing_locks
    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """What would run where, and why. It reads no data, and an argument may be a `Spec`."""
        return plan_of(self._call("plan", args, kwargs))

    @releasing_locks
    def compare(self, /, *args: Any, **kwargs: Any) -> Comparison:
        """Run under every strategy, check that the results agree, and tabulate the cost."""
        return compare(self._call("compare", args, kwargs))

    @releasing_locks
    def verify(self, /, *args: Any, **kwargs: Any) -> None:
        """Check each kernel's declaration on these arguments, or raise `VerificationError`.

        The keywords `rtol` and `atol` set the tolerances, unless the function has such parameters.
        """
        verify(self._with_keywords(kwargs, "rtol", "atol")._call("verify", args, kwargs))

    @releasing_locks
    def breakeven(self, /, *args: Any, **kwargs: Any) -> Breakeven:
        """Time both sides as the largest argument grows, and find where the GPU starts to win.

        An argument may be a `Spec`. The keyword `sizes` lists the sizes to try, such as
        ["1MiB", "1GiB"], unless the function has such a parameter.
        """
        is_ours = all(parameter.name != "sizes" for parameter in self._parameters)
        sizes = kwargs.pop("sizes", None) if is_ours else None
        return breakeven(self._call("breakeven", args, kwargs), sizes)

    def map(self, items: Iterable[Any], /, *args: Any, **kwargs: Any) -> Results:
        """An iterator over the results for many items, in order, batched and overlapped.

        An item is the function's first argument, or a tuple of its first few. Further arguments
        are the same for all items.
        """
        options = self._call("map", args, kwargs).options
        if options.mutates:
            raise OptionError(
                "map works on copies of its items, so it takes no mutates.\n"
                f"Call {self._name} for each item."
            )
        drawn = ItemReader(items, signature_of(self._fn), len(args), kwargs)
        quiet = self.options(progress=False) if options.progress else self
        batches = windows(
            self._fn, drawn, lambda item: quiet._call("map", item.args + args, kwargs)
        )
        bar = Bar(self._name, options.progress, unit="item") if options.progress else None
        if bar is not None:
            bar.expect(operator.length_hint(items) or None)
        return Results(batches, options, bar)

    def options(self, **options: Unpack[PipelineOptions]) -> Pipeline:
        """The same pipeline with these options changed."""
        return Pipeline(self._fn, self._options.updated(options))

    def __get__(self, instance: object, owner: type | None = None) -> Pipeline:
        if instance is None:
            return self
        return Pipeline(types.MethodType(self._fn, instance), self._options)

    def __getstate__(self) -> dict[str, Any]:
        """A copy in another process starts afresh, and runs there."""
        options = dataclasses.replace(self._options, client=None)
        return vars(self) | {"_options": options}

    def __repr__(self) -> str:
        return f"<pipeline {self._name}>"

    def _with_keywords(self, kwargs: dict[str, Any], *names: str) -> Pipeline:
        """This pipeline, with those options taken out of `kwargs` that are no parameters."""
        ours = set(names) & set(kwargs) - {parameter.name for parameter in self._parameters}
        return self.options(**{name: kwargs.pop(name) for name in ours}) if ours else self

    def _call(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        if active.get() is not None:
            raise TraceError(
                f"{self._name}.{method}(...) was called inside a pipeline or a kernel.\n"
                f"Call {self._name}(...) itself there: it becomes part of the outer run."
            )
        if (names := self._named.get(len(args))) is None:
            names = self._named[len(args)] = self._names(len(args))
        options = self._options
        cluster = None if options.client is None else Cluster(options.client, options.device)
        call = Call.of(self._name, self._fn, names, args, kwargs, options, cluster)
        call.state_cache = self._state_cache if call.fn is self._fn else None
        return call

    def _names(self, count: int) -> list[str]:
        """A name for each of `count` positional arguments."""
        kinds = inspect.Parameter
        names = [p.name for p in self._parameters if p.kind < kinds.VAR_POSITIONAL][:count]
        rest = next((p.name for p in self._parameters if p.kind is kinds.VAR_POSITIONAL), "args")
        return names + [f"{rest}[{index}]" for index in range(count - len(names))]
