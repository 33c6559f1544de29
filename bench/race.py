"""One workload under every contender: `python -m bench.race NAME BYTES REPEATS FILE [--baselines]`.

It gets a process of its own, because JAX never gives device memory back.
"""

import functools
import importlib.util
import json
import statistics
import sys
from dataclasses import asdict
from pathlib import Path

import residency as rs
from bench import floor, standings
from bench.checking import WrongResultError, checker, in_turns, timed
from bench.footprint import Footprint
from bench.peers import blocks, by_hand, compilers
from bench.standings import Entry
from bench.workloads import WORKLOADS
from residency.core.units import format_bytes

#: A peer is called again until it has had the repeats, or two calls and this many seconds.
PATIENCE = 1.5
KEPT = 3
#: A workload that takes Residency longer than this gets three repeats at most.
SLOW = 0.7
#: What would take minutes runs on so small a part of the data, and its time is scaled up.
NUMPY_SHARE = {"chain5": 16, "spectra": 16, "tomography": 256, "deconvolution": 512}
NAIVE_SHARE = {"deconvolution": 64}


class Race:
    def __init__(self, workload, nbytes, repeats):
        self.workload, self.nbytes, self.repeats = workload, nbytes, repeats
        self.arguments = workload.arguments(nbytes)
        self.check, returned = checker(workload, self.arguments)
        self.source = floor.pinned_like(self.arguments[0])
        self.target = floor.pinned_empty(returned.shape, returned.dtype)
        self.entries = {}

    def own(self):
        """Residency and the floor, in turns. A wrong result ends the benchmark."""
        workload, (x, *small), check = self.workload, self.arguments, self.check
        pipeline = workload.pipeline()
        calls = {
            standings.ORDINARY: lambda: pipeline(x, *small),
            standings.PINNED: lambda: pipeline(self.source, *small),
        }
        for name, call in calls.items():
            rs.release_memory()
            self.entries[name] = _first_call(call, check)
        if self.entries[standings.PINNED].first > SLOW:
            self.repeats = min(self.repeats, 3)
        link = functools.partial(floor.link_alone, self.source, self.target)
        moves = {n: link(n, workload.overlaps) for n in (1, 64)}
        racing = {parts: (move, None) for parts, move in moves.items()}
        racing[standings.STAGING] = floor.link_and_staging(moves[64], x), None
        laps = in_turns(racing | {name: (f, check) for name, f in calls.items()}, self.repeats)
        fastest = min((laps.pop(parts) for parts in moves), key=statistics.median)
        for name, seconds in {standings.FLOOR: fastest, **laps}.items():
            self.entries.setdefault(name, Entry()).seconds = seconds
        # The call that takes over the pool's idle block does not count.
        kept = timed(calls[standings.ORDINARY], 1 + min(KEPT, self.repeats), check, keep=[])[1:]
        self.entries[standings.KEPT] = Entry(kept)
        run = pipeline.run(x, *small)
        counts = f"{run.crossings.count} crossings (naive {run.plan.naive_crossings.count})"
        uploaded = run.crossings.bytes_up / sum(each.nbytes for each in self.arguments)
        chunks = " + ".join(str(len(stage.chunks)) for stage in run.plan._schedule.stages)
        sizes = f"{rs.Spec.of(x)} to {format_bytes(self.target.nbytes)}"
        title = f"{sizes}: {counts}, {chunks} chunks, bound by {run.profile.bound}"
        del run
        rs.release_memory()
        return title, uploaded

    def peer(self, name, call):
        """A peer's wrong result is reported."""
        check = _Noting(self.check)
        self.entries[name] = entry = _first_call(call, check)
        while len(entry.seconds) < self.repeats and (
            len(entry.seconds) < 2 or sum(entry.seconds) < PATIENCE
        ):
            entry.seconds += timed(call, 1, check)
        entry.is_wrong = check.is_wrong

    def once(self, name, function, share):
        workload = self.workload
        arguments = workload.arguments(self.nbytes // share) if share > 1 else self.arguments
        check = _Noting(checker(workload, arguments)[0] if share > 1 else self.check)
        first = _first_call(lambda: function(arguments), check)
        figures = (first.device, first.host) if share == 1 else (None, None)
        self.entries[name] = Entry([share * first.first], None, *figures, share, check.is_wrong)

    def peers(self):
        workload, arguments = self.workload, self.arguments
        resident = functools.partial(by_hand.resident, workload, arguments)
        self.peer(standings.RESIDENT_PINNED, lambda: resident(self.target))
        streams = by_hand.three_streams(workload, self.source, arguments[1:], self.target)
        self.peer(standings.STREAMS, streams)

    def baselines(self):
        workload, arguments, name = self.workload, self.arguments, self.workload.name
        self.peer(standings.DASK, lambda: blocks.run(workload, arguments))
        self.peer(standings.RESIDENT, lambda: by_hand.resident(workload, arguments))
        naive = functools.partial(by_hand.naive, workload)
        self.once(standings.NAIVE, naive, NAIVE_SHARE.get(name, 4))
        self.once(standings.NUMPY, lambda given: workload.plain(*given), NUMPY_SHARE.get(name, 32))
        if importlib.util.find_spec("torch"):
            torch = compilers.Torch()
            in_torch = compilers.on_device(torch, name, arguments)
            self.peer(standings.TORCH, lambda: torch.down(in_torch()))
            torch.xp.cuda.empty_cache()
            self.peer(standings.TORCH_PINNED, lambda: torch.down_into(self.target, in_torch()))
            torch.xp.cuda.empty_cache()
        if importlib.util.find_spec("jax"):
            jax = compilers.Jax()
            in_jax = compilers.on_device(jax, name, arguments)
            self.peer(standings.JAX, lambda: jax.down(in_jax()))


class _Noting:
    def __init__(self, check):
        self._check, self.is_wrong = check, False

    def __call__(self, result):
        try:
            self._check(result)
        except WrongResultError:
            self.is_wrong = True


def _first_call(call, check):
    results = []
    with Footprint() as footprint:
        (seconds,) = timed(call, 1, keep=results)
    check(results.pop())
    return Entry([], seconds, footprint.device, footprint.host)


def main(name, nbytes, repeats, path, baselines=None):
    race = Race(WORKLOADS[name], int(nbytes), int(repeats))
    title, uploaded = race.own()
    race.peers()
    if baselines:
        race.baselines()
    entries = {name: asdict(entry) for name, entry in race.entries.items()}
    Path(path).write_text(json.dumps({"title": title, "uploaded": uploaded, "entries": entries}))


if __name__ == "__main__":
    main(*sys.argv[1:])
