"""A Dask graph under construction, which knows where each task runs and what it needs."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode, Task, TaskRef

from residency.core.spec import Spec
from residency.distributed.blocks import Block, Key, loaded
from residency.io.regions import Hosted


class TaskGraph:
    def __init__(self, token: str) -> None:
        self.unsent: dict[Key, Hosted] = {}
        """The client's own data that tasks read."""
        self.owners: dict[Key, str] = {}
        self._token, self._numbers = token, itertools.count()
        self._tasks: dict[str, dict[Any, Any]] = {}
        self._foreign: list[HighLevelGraph] = []
        self._needs: dict[Key, Sequence[Key]] = {}
        self._arrivals: dict[Key, dict[object, int]] = {}

    def name(self, label: str) -> str:
        """Dask's dashboard shows a name up to its first hyphen."""
        shown = label.replace("-", "\N{MINUS SIGN}")
        return f"{shown}-{self._token}{next(self._numbers)}"

    def add(self, key: Key, owner: str | None, function: Callable[..., Any], *args: Any) -> Key:
        """Each `Block` among the arguments stands for its data."""
        given = [TaskRef(arg.key) if isinstance(arg, Block) else arg for arg in args]
        self._tasks.setdefault(key[0], {})[key] = Task(key, function, *given)
        self._needs[key] = [arg.key for arg in args if isinstance(arg, Block)]
        self.owners |= {key: owner} if owner else {}
        return key

    def add_data(self, key: Key, data: Any) -> None:
        self._tasks.setdefault(key[0], {})[key] = DataNode(key, data)

    def add_unsent(self, key: Key, owner: str | None, data: Hosted) -> None:
        self.unsent[key] = data
        self.owners |= {key: owner} if owner else {}
        self.arrives(key, key, data.nbytes)

    def arrives(self, task: Key, what: object, nbytes: int) -> None:
        """Note that a task's worker must fetch something, unless it already has."""
        if nbytes:
            self._arrivals.setdefault(task, {})[what] = nbytes

    def as_array(
        self, label: str, spec: Spec, axis: int | None, blocks: Sequence[Block], chunks: Any
    ) -> Any:
        """A Dask array of these blocks. Its graph has just its own layer."""
        import dask.array

        name = self.name(label)
        for at, block in enumerate(blocks):
            index = (at * (each == axis) for each in range(spec.ndim))
            self.add((name, *index), block.owner, loaded, block)
        layer = HighLevelGraph({name: self._tasks[name]}, {name: set()})
        return dask.array.Array(layer, name, chunks, spec.dtype)

    def adopt(self, array: Any, needs: Sequence[Key] = ()) -> list[Key]:
        """The keys of a Dask array's blocks. `needs` has those of ours that it reads."""
        self._foreign.append(array.dask)
        keys = [(array.name, *index) for index in itertools.product(*map(range, array.numblocks))]
        self._needs[(array.name,)] = needs
        for key in keys:
            self._needs.setdefault(key, [(array.name,)])
        return keys

    def needed_for(self, keys: Iterable[Key]) -> set[Key]:
        needed, left = set[Key](), list(keys)
        while left:
            if (key := left.pop()) not in needed:
                needed.add(key)
                left += self._needs.get(key, ())
        return needed

    def network(self, keys: Iterable[Key]) -> Counter[str]:
        """The bytes that each worker must fetch for these tasks."""
        fetched = {
            (self.owners[key], what): nbytes
            for key in keys
            if key in self.owners
            for what, nbytes in self._arrivals.get(key, {}).items()
        }
        totals: Counter[str] = Counter()
        for (worker, _), nbytes in fetched.items():
            totals[worker] += nbytes
        return totals

    def finished(self) -> HighLevelGraph:
        layers: dict[str, Any] = {}
        below: dict[str, set[str]] = {}
        for graph in self._foreign:
            layers |= graph.layers
            below |= graph.dependencies
        pinned = {"workers": functools.partial(_pinned, self.owners)} if self.owners else None
        layers |= {name: MaterializedLayer(tasks, pinned) for name, tasks in self._tasks.items()}
        for name, tasks in self._tasks.items():
            below[name] = {
                need[0] for key in tasks for need in self._needs.get(key, ())
            } & layers.keys()
        return HighLevelGraph(layers, below)


def _pinned(owners: dict[Key, str], key: Key) -> list[str]:
    return [owners[key]] if key in owners else []
