"""One call of a pipeline: its arguments and options, and its trace."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from residency.core.buffer_cache import BufferCache
from residency.core.costs import Machine, Side
from residency.core.errors import DeviceError, InputError
from residency.core.namespaces import is_on_device
from residency.core.spec import Spec
from residency.core.trees import leaves, map_named_leaves, named_leaves
from residency.devices.cuda import as_cupy
from residency.executor.options import Options, PipelineOptions
from residency.introspection.state import StateCache
from residency.io.regions import Region
from residency.io.suitability import is_dask
from residency.ir.nodes import Graph, Value, ValueId
from residency.ir.samples import Sampler, Samples
from residency.planner.request import Request
from residency.report.plan import Title
from residency.runtime.device_context import DeviceContext
from residency.runtime.memory import host_memory
from residency.runtime.output_targets import OutputTargets
from residency.runtime.registry import holder_of, machine_for, try_context
from residency.runtime.sampling import sampler
from residency.trace.inputs import accepted, is_source, looks_like_array
from residency.trace.labels import call_labelled, has_labels, stripped
from residency.trace.segments import RestartError
from residency.trace.symbolic import Symbol
from residency.trace.trace import Trace
from residency.trace.tracing import Mode, trace_function

_STRICT = "strict=True allows none."


class Remote(Protocol):
    """What a call needs of its cluster before it runs there."""

    @property
    def machine(self) -> Machine: ...

    @property
    def sample(self) -> Sampler: ...

    def simulated(self) -> Remote: ...


@dataclass(slots=True)
class Call:
    name: str
    fn: Callable[..., Any]
    arg_names: Sequence[str]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    options: Options
    forced: tuple[int, int] | None = None
    """For `verify`: which of its cuts a lone kernel takes, and the chunks' length."""
    advice: Callable[[Graph, Request], Request] | None = None
    """Takes the place of what `auto` would measure and choose."""
    output_targets: OutputTargets | None = None
    keep: Callable[[BufferCache[ValueId]], None] | None = None
    """Takes what the run has kept."""
    cluster: Remote | None = None
    is_lazy: bool = False
    """Whether an argument is a Dask array."""
    state_cache: StateCache | None = None
    """The pipeline's own, which lasts from call to call."""

    @classmethod
    def of(
        cls,
        name: str,
        fn: Callable[..., Any],
        names: Sequence[str],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        options: Options,
        cluster: Remote | None,
    ) -> Call:
        """The call, with sources as regions, and CUDA tensors as CuPy arrays on their device."""
        is_lazy = False
        if not _are_arrays(args, kwargs):
            if has_labels((args, kwargs)):
                (args, kwargs), labels = stripped((tuple(args), kwargs))
                fn = functools.partial(call_labelled, fn, labels)
            args = list(map(_imported, names, args))
            kwargs = {key: _imported(key, argument) for key, argument in kwargs.items()}
            given = leaves((args, kwargs))
            is_lazy = any(isinstance(x, Region) and is_dask(x.backend.origin) for x in given)
            if cluster is None and (held := list(filter(is_on_device, given))):
                options = replace(options, device=holder_of(options.device, held))
        return cls(name, fn, names, args, kwargs, options, cluster=cluster, is_lazy=is_lazy)

    @property
    def machine(self) -> Machine:
        return self.cluster.machine if self.cluster else machine_for(self.options.device)

    @property
    def title(self) -> str:
        arrays = [Value((-1, 0), name, Spec.of(leaf)) for name, leaf in self.arrays()]
        return str(Title(self.name, arrays))

    @property
    def delivery(self) -> Side:
        """Without a GPU, the device that "auto" stands for is the CPU."""
        stays = self.options.output == "device" and self.machine.gpu
        return "gpu" if stays else "cpu"

    def check_runnable(self) -> None:
        for name, leaf in () if _are_arrays(self.args, self.kwargs) else self.arrays():
            if isinstance(leaf, Spec):
                raise InputError(
                    f"{name} is a Spec, which has no data to run on.\n"
                    f"Pass an array, or call {self.name}.plan(...) to see the plan."
                )
        is_named = self.options.strategy != "cpu" and (
            self.options.device != "auto" or self.cluster
        )
        if is_named and (machine := self.machine).gpu and machine.missing:
            raise DeviceError(
                f"device={self.options.device!r} is not available.\n{machine.missing}"
            )

    def on_some_device(self) -> Call:
        """This call, on the simulated device if "auto" finds no GPU."""
        device, cluster = self.options.device, self.cluster
        if device != "auto" or (self.machine.gpu and (cluster or try_context(device))):
            return self
        cluster = cluster and cluster.simulated()
        return replace(self, options=replace(self.options, device="simulated"), cluster=cluster)

    def trace(self, *, fresh: bool, reads_data: bool = True, **mode: Any) -> Trace:
        """Trace the call. Unless `fresh`, it may rely on earlier samples, which runs check.

        `mode` has fields of a `Mode`.
        """
        sample = self.cluster.sample if self.cluster else sampler(self.context_for_samples)
        samples, options = Samples(sample, fresh=fresh, reads_data=reads_data), self.options
        samples.room = self._room
        usual = {"refusal": _STRICT * options.strict, "mutates": options.mutates}
        how = Mode(**{**usual, "state_cache": self.state_cache, **mode})
        try:
            trace = trace_function(self.fn, self.arg_names, self.args, self.kwargs, samples, how)
        except RestartError:
            pass
        except Exception as error:
            if not samples.used_memory:
                self._advise_on(error)
                raise
        else:
            if not trace.is_unchecked(self.delivery):
                return trace
        return self.trace(fresh=True, reads_data=reads_data, **mode)

    def _advise_on(self, error: Exception) -> None:
        """Options are easily given to the call itself, which passes them to the function."""
        for name in self.kwargs if isinstance(error, TypeError) else ():
            if f"unexpected keyword argument {name!r}" not in str(error):
                continue
            if name in PipelineOptions.__annotations__:
                error.add_note(f"To set the option, use {self.name}.options({name}=...)(...).")
            elif name == "out":
                error.add_note(f"To write into an array, use {self.name}.run(..., out=...).")

    def request(self, machine: Machine | None = None) -> Request:
        options = self.options
        sizes = (options.chunk_bytes, options.memory_limit, options.fuse)
        return Request(
            machine or self.machine,
            options.strategy,
            *sizes,
            forced=self.forced,
            prefetch=options.prefetch,
            host_bytes=self.host_bytes,
        )

    @property
    def host_bytes(self) -> int:
        return self.options.host_limit or _half_of_the_host()

    def _room(self) -> int:
        limit = None if self.options.strategy == "cpu" else self.request().limit
        return min(limit or self.host_bytes, self.host_bytes)

    def context_for_samples(self) -> DeviceContext | None:
        """Planning from specs never starts CUDA, so that it works where the GPU is elsewhere."""
        machine = machine_for(self.options.device)
        if machine.gpu is None or machine.missing or self.options.strategy == "cpu":
            return None
        from_specs = any(isinstance(leaf, Spec) for leaf in leaves((self.args, self.kwargs)))
        return None if from_specs and not machine.gpu.modelled else try_context(self.options.device)

    def arrays(self) -> list[tuple[str, Any]]:
        arguments = [*zip(self.arg_names, self.args, strict=True), *self.kwargs.items()]
        named = (item for name, argument in arguments for item in named_leaves(name, argument))
        return [(name, leaf) for name, leaf in named if looks_like_array(leaf)]


@functools.cache
def _half_of_the_host() -> int:
    return host_memory() // 2


def _are_arrays(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return {*map(type, args), *map(type, kwargs.values())} <= {np.ndarray}


def _imported(name: str, argument: Any) -> Any:
    """An argument without a tensor or a source stays the very same object."""

    def imported(name: str, leaf: Any) -> Any:
        leaf = as_cupy(name, leaf)
        return accepted(name, leaf) if is_source(leaf) and not isinstance(leaf, Symbol) else leaf

    rebuilt = map_named_leaves(imported, name, argument)
    return argument if all(map(operator.is_, leaves(rebuilt), leaves(argument))) else rebuilt
