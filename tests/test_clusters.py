"""The same pipelines on a cluster of worker processes: results, counts, and who does what."""

import importlib
import json
import logging
import random
import re
import sys
import threading
import types
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import dask.array
import distributed
import numpy as np
import pytest
from dask.utils import key_split

import residency as rs
from residency.distributed.cluster import Cluster
from tests.clusters import addresses, without_gpu
from tests.commands import X
from tests.helpers import (
    STRATEGIES,
    add_one,
    along_columns,
    along_rows,
    assert_close,
    assert_same,
    double,
    moved,
    negate_on_cpu,
    notes,
    numbers,
)
from tests.random_chains import padded_sum, random_chain
from tests.random_dags import flip, random_dag, triple_on_gpu

ROWS = numbers(600, 50)
smooth = rs.kernel(lambda x: padded_sum(x, 0, 2, 2, "reflect"), split=0, halo=2)


def chain(x):
    return double(add_one(double(add_one(double(x)))))


def standardize(x):
    y = np.log1p(double(x))
    return (y - y.mean()) / y.std()


@pytest.fixture
def on(client, device):
    """Makes a pipeline for the cluster, whose chunks are so small that every worker gets a slab."""
    options = {"client": client, "device": device, "strategy": "streamed", "chunk_bytes": 8000}
    return lambda fn, **more: rs.pipeline(fn, **options | more)


def sizes(crossings):
    return Counter((each.value, each.direction, each.nbytes) for each in crossings)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_random_dags_equal_the_local_results(strategy, on):
    shared_out = 0
    for seed in range(8 * STRATEGIES.index(strategy), 8 * STRATEGIES.index(strategy) + 8):
        dag, _, arguments = random_dag(seed, gpu_only=strategy != "cpu", surprises=seed % 2)
        pipeline = on(dag, strategy=strategy, chunk_bytes=random.Random(seed).choice([100, 400]))
        run = pipeline.run(*arguments)
        assert_same(run.result, pipeline.options(client=None)(*arguments))
        assert seed % 2 or sizes(run.crossings) == sizes(run.plan.crossings)
        shared_out += len(run.workers) == 3
    assert shared_out >= 4


def test_random_chains_of_halos_are_exact(on):
    for seed in range(10):
        steps, x, options = random_chain(seed)
        run = on(steps, chunk_bytes=options["chunk_bytes"]).run(x)
        assert_same(run.result, steps(x))
        assert sizes(run.crossings) == sizes(run.plan.crossings), seed


def test_crossings_are_summed_and_shown_by_worker_apart_from_the_network(on, client, caplog):
    caplog.set_level(logging.INFO, "residency")
    run = on(chain).run(ROWS)
    assert_same(run.result, chain(ROWS))
    assert moved(run.crossings) == [("up", "x"), ("down", "double#3")]
    assert (run.crossings.nbytes, run.plan.naive_crossings.count) == (2 * ROWS.nbytes, 10)
    assert list(run.workers) == addresses(client)
    for address, worker in run.workers.items():
        assert (worker.slabs, worker.crossings.bytes_up) == (1, ROWS.nbytes // 3)
        assert worker.network_bytes == 2 * ROWS.nbytes // 3
        assert re.search(rf"{address} +1 +39.1 KiB +39.1 KiB +78.1 KiB", str(run))
    assert "2 crossings, 234.4 KiB (naive plan: 10" in caplog.text
    assert "234.4 KiB over the network" in caplog.text


def test_only_halos_travel_between_workers(on):
    run = on(smooth).run(ROWS)
    halos = 4 * 2 * ROWS[0].nbytes
    assert (run.crossings.bytes_up, run.crossings.bytes_down) == (ROWS.nbytes + halos, ROWS.nbytes)
    assert run.network_bytes == 2 * ROWS.nbytes + halos


def test_a_slab_waits_on_its_device_for_a_reduction(on):
    run = on(standardize).run(ROWS)
    assert_close(run.result, standardize(ROWS))
    assert ROWS.nbytes < run.crossings.bytes_up < ROWS.nbytes + 100
    assert ROWS.nbytes < run.crossings.bytes_down < ROWS.nbytes + 100
    assert sizes(run.crossings) == sizes(run.plan.crossings)
    assert "Kept on the workers' devices for a later phase" in str(run.plan)
    assert on(standardize)(ROWS).tobytes() == run.result.tobytes()


def test_without_room_a_slab_is_computed_again(on):
    limit = ROWS.nbytes // 4
    run = on(standardize, chunk_bytes=1000, memory_limit=limit).run(ROWS)
    assert_close(run.result, standardize(ROWS))
    assert run.peak_device_bytes <= limit
    assert moved(run.crossings).count(("up", "x")) == 2 and run.crossings.bytes_down < 121_000


def test_a_slab_also_waits_for_a_kernel_with_reduce(on):
    total = rs.kernel(lambda x: x.sum(axis=0), split=0, reduce=np.add)
    run = on(lambda x: double(x) - total(double(x))).run(ROWS)
    assert_same(run.result, 2 * ROWS - 2 * ROWS.sum(axis=0))
    assert run.crossings.bytes_up < 1.01 * ROWS.nbytes


def test_partial_results_merge_in_the_order_of_the_slabs(on):
    def join(a, b):
        return np.concatenate([a, b])

    firsts = rs.kernel(lambda x: x[:, 0].copy(), split=0, reduce=join)
    x = np.arange(3 * 9 * 64 * 2).reshape(-1, 2)
    run = on(firsts, chunk_bytes=16).run(x)
    assert sum(worker.slabs for worker in run.workers.values()) == 24
    assert_same(run.result, x[:, 0])


def test_constants_go_up_once_for_each_worker(on):
    x, dark, flat = numbers(3 * 2 * 64, 20), numbers(20, seed=1), numbers(20, seed=2) + 9
    run = on(lambda x, dark, flat: (x - dark) / (flat - dark), chunk_bytes=80).run(x, dark, flat)
    assert_same(run.result, (x - dark) / (flat - dark))
    assert run.crossings.count == 4
    for worker in run.workers.values():
        assert (worker.slabs, worker.crossings.bytes_up) == (2, x.nbytes // 3 + 2 * dark.nbytes)


@pytest.mark.parametrize("method", ["tasks", "p2p"])
def test_a_change_of_axis_is_a_rechunk(method, on, client):
    with (
        dask.config.set({"array.rechunk.method": method}),
        distributed.get_task_stream(client) as ran,
    ):
        run = on(lambda x: along_columns(along_rows(x))).run(ROWS)
    assert_same(run.result, along_columns(along_rows(ROWS)))
    assert any(key_split(task["key"]).startswith("rechunk") for task in ran.data)
    assert run.network_bytes == pytest.approx((2 + 2 / 3) * ROWS.nbytes, 0.01)


def test_tasks_are_named_after_their_steps_and_inputs_are_sent_once(on, client):
    with distributed.get_task_stream(client) as ran:
        run = on(lambda x: negate_on_cpu(double(x - add_one(x).max()))).run(ROWS)
    names = Counter(key_split(task["key"]) for task in ran.data)
    step = "x \N{MINUS SIGN} max(add_one)"
    assert names[f"add_one, {step}"] == 3 and names["merge of max(add_one)"] == 1
    assert names[f"{step}, double, negate_on_cpu"] == 3
    assert run.network_bytes < 2 * ROWS.nbytes + 100


def test_gpu_stages_go_only_to_workers_with_a_gpu(on, client):
    first, *others = addresses(client)
    with without_gpu(client, [first]):
        run = on(triple_on_gpu).run(ROWS)
        assert_same(run.result, 3 * ROWS)
        assert list(run.workers) == others
        assert list(on(negate_on_cpu).run(ROWS).workers) == [first, *others]
        lazy = on(triple_on_gpu)(dask.array.from_array(ROWS, (200, 50)))
        assert_same(client.compute(lazy, workers=[first]).result(), 3 * ROWS)


def test_a_cluster_without_a_gpu(on, client):
    with without_gpu(client, addresses(client)):
        with pytest.raises(rs.DeviceError, match="No worker of the cluster has a GPU"):
            on(triple_on_gpu)(ROWS)
        with pytest.raises(
            rs.DeviceError, match=r"(?s)triple_on_gpu runs only on the GPU.*No worker"
        ):
            on(triple_on_gpu, device="auto")(ROWS)
        run = on(chain, device="auto").run(ROWS)
    assert_same(run.result, chain(ROWS))
    assert (run.crossings.count, len(run.workers)) == (0, 3)


def test_the_client_opens_no_device(on, monkeypatch):
    def refuse(*arguments):
        raise AssertionError("The client used a device.")

    monkeypatch.setattr("residency.runtime.device_context.DeviceContext.issue", refuse)
    monkeypatch.setattr("residency.runtime.device_context.DeviceContext.visit", refuse)
    monkeypatch.setattr("residency.runtime.registry.CudaDevice", refuse)
    halve = rs.kernel(lambda x: x[:, ::2] > 4, split=0, where="gpu")
    assert_same(on(halve)(ROWS), ROWS[:, ::2] > 4)
    assert on(halve).plan(rs.Spec((10**5, 50), "f4")).crossings.bytes_down == 10**5 * 25


def test_uncut_kernels_stay_resident_on_one_worker(on):
    run = on(lambda x: flip(flip(flip(x))).sum(axis=0), chunk_bytes=None).run(ROWS)
    assert_same(run.result, ROWS.sum(axis=0)[::-1])
    assert (run.crossings.count, len(run.workers)) == (2, 1)


def test_results_that_only_a_run_can_tell(on):
    select = rs.kernel(lambda x: x[x[:, 0] > 6], split=0, returns=rs.Spec((None, 50), "f4"))
    table = rs.kernel(lambda x: {"rows": len(x), "top": x.max(axis=0)}, where="cpu")
    nothing = rs.kernel(lambda x: x[x[:, 0] > 99], split=0, returns=rs.Spec((None, 50), "f4"))

    def several(x):
        chosen, found = select(x), table(x)
        return chosen, double(chosen) - chosen.max(), found, x - found["top"], nothing(x), x, "text"

    assert_same(on(several)(ROWS), several(ROWS))


def test_an_impure_kernel_runs_once(on, tmp_path):
    @rs.kernel(pure=False, where="cpu")
    def noise(x):
        with open(tmp_path / "calls", "a") as file:
            file.write("x")
        return np.random.default_rng().integers(0, 99, x.shape[:1])[:, None]

    def noisy(x):
        drawn = noise(x)
        return drawn, double(x) + drawn

    drawn, result = on(noisy)(ROWS)
    assert_same(result, 2 * ROWS + drawn)
    assert (tmp_path / "calls").read_text() == "x"


def test_a_redefined_kernel_is_never_stale(on):
    notebook = {"rs": rs, "__name__": "__main__"}
    for step, right in ((1, 100), (100, 199)):
        exec(f"@rs.kernel(split=True)\ndef add(x):\n    return x + {step}", notebook)
        assert_same(on(notebook["add"])(np.full(9000, 99)), np.full(9000, right))


def test_closures_and_modules_that_workers_lack_travel_as_they_are_now(on, monkeypatch):
    settings, helpers = types.ModuleType("settings"), types.ModuleType("helpers")
    for module in (settings, helpers):
        module.__file__ = f"{module.__name__}.py"
        monkeypatch.setitem(sys.modules, module.__name__, module)
    settings.unused = threading.Lock()
    source = "import settings\ndef scaled(x, n):\n"
    source += "    return scaled(x, n - 1) * settings.gain if n else x"
    exec(source, vars(helpers))
    scaled, offset = helpers.scaled, np.float32(0.5)
    kernel = rs.kernel(lambda x: scaled(x, 2) + offset, split=True)
    for settings.gain in (2, 3):
        assert_same(on(kernel)(ROWS), ROWS * settings.gain**2 + offset)


LIBRARY = """
import functools, sys, threading
import residency as rs
gain, lock, itself = 1, threading.Lock(), sys.modules[__name__]

@functools.lru_cache
def cached(): return gain
def by_name(module): return getattr(module, "ga" + "in")
def helper(): return gain

class Detector:
    offset = 0
    def apply(self, x): return x * helper() + self.offset

@rs.kernel(split=True)
def locked(x):
    with lock: return x * gain

kernels = [
    locked,
    rs.kernel(lambda x: x * cached(), split=True),
    rs.kernel(lambda x: x * by_name(itself), split=True),
    rs.kernel(lambda x: Detector().apply(x) - 3, split=True),
]
"""


def test_workers_do_not_use_the_globals_of_their_own_copy_of_a_module(
    on, client, tmp_path, monkeypatch
):
    (tmp_path / "library.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    client.run(lambda: sys.path.insert(0, str(tmp_path)))
    library = importlib.import_module("library")
    monkeypatch.setitem(sys.modules, "library", sys.modules.pop("library"))
    library.gain, library.Detector.offset = 5, 3
    assert_same(on(lambda x: [kernel(x) for kernel in library.kernels])(ROWS), [5 * ROWS] * 4)


def test_a_notebooks_cached_function_travels_and_its_lock_is_refused(on):
    notebook = {"rs": rs, "__name__": "__main__"}
    exec(LIBRARY, notebook)
    assert_same(on(notebook["kernels"][1])(ROWS), ROWS)
    with pytest.raises(rs.ClusterError, match="cannot be sent to the workers: the global lock is"):
        on(notebook["locked"])(ROWS)


def test_partial_results_may_be_plain_python(on):
    def union(a, b):
        return {"tops": sorted({*a["tops"], *b["tops"]})}

    tops = rs.kernel(lambda x: {"tops": np.unique(x).tolist()}, split=0, reduce=union, where="cpu")
    assert on(tops)(np.arange(6000) // 1000) == {"tops": list(range(6))}


def test_what_would_overfill_a_worker_is_cut_or_refused(on, client, monkeypatch):
    offers = Cluster._offers
    limited = {"memory": ROWS.nbytes, "threads": 1}
    monkeypatch.setattr(
        Cluster, "_offers", lambda self: {a: replace(o, **limited) for a, o in offers(self).items()}
    )
    run = on(standardize, strategy="cpu", chunk_bytes=None).run(ROWS)
    assert sum(worker.slabs for worker in run.workers.values()) == 16
    with pytest.raises(rs.PlanError, match="flip runs on whole arrays, so one worker must hold"):
        on(flip, strategy="cpu")(np.tile(ROWS, 2))


def test_an_error_keeps_its_type_and_names_the_chunk_and_the_worker(on, client):
    @rs.kernel(split=0, returns=lambda x: x)
    def fussy(x):
        return x * {False: 1}[bool((x < 0).any())]

    x = ROWS.copy()
    x[450] = -1
    with pytest.raises(KeyError) as raised:
        on(lambda x: fussy(x) - fussy(x).mean())(x)
    assert re.search(r"kernel fussy.* on chunk 440:480 along axis 0 of x", notes(raised.value))
    assert f"on the worker {addresses(client)[2]}" in notes(raised.value)


def test_numpys_error_settings_reach_the_workers(on):
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        on(lambda x: x / 0, strategy="cpu")(ROWS)


def test_compare(on, device):
    table = on(chain).compare(ROWS)
    counts = {name: row.crossings.count for name, row in table.items()}
    assert (counts["naive"], counts["resident"], counts["streamed"], counts["cpu"]) == (10, 2, 2, 0)
    assert "with 3 workers" in str(table) and "results agree" in str(table)
    assert table.modelled == (device == "simulated")


def test_map_verify_and_breakeven(on):
    items = [ROWS[:5], ROWS, ROWS[5:10]]
    results = on(chain).map(items)
    assert_same(list(results), list(map(chain, items)))
    assert results.crossings.bytes_up == sum(item.nbytes for item in items)
    assert on(lambda x: smooth(triple_on_gpu(x))).verify(ROWS[:30]) is None
    with pytest.raises(rs.VerificationError, match="differs from its plain function"):
        on(rs.kernel(lambda x: np.cumsum(x, axis=0), split=0)).verify(ROWS[:30])
    assert len(on(chain).breakeven(ROWS, sizes=["4KiB"])) == 1


def test_threads_share_a_cluster(on):
    inputs = [ROWS + n for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(on(standardize).run, inputs))
    for x, run in zip(inputs, runs, strict=True):
        assert_close(run.result, standardize(x))
        assert run.crossings.bytes_up < x.nbytes + 100


def test_what_a_cluster_cannot_do_is_refused(on, device):
    with pytest.raises(rs.OptionError, match="is not a Dask client"):
        on(chain, client="tcp://127.0.0.1:8786")
    with pytest.raises(rs.OptionError, match="each worker of a cluster has its own"):
        on(chain, device="cuda:1")(ROWS)
    with pytest.raises(rs.OptionError, match="needs one device"):
        on(chain, output="device")(ROWS)
    with pytest.raises(rs.InputError, match="x is on this process's device"):
        on(chain)(rs.pipeline(double, device=device, output="device")(ROWS))
    with pytest.raises(rs.PlanError, match=r"flip needs .* memory_limit is"):
        on(lambda x: flip(double(x)), memory_limit=ROWS.nbytes // 2)(ROWS)


def test_the_command_takes_a_scheduler(command, client, folder):
    with open("p.py", "a") as file:
        file.write(
            "\nclass Gain:\n    by = 2\nscaled = rs.kernel(lambda x: x * Gain.by, split=0)\n"
        )
    flags = ["--scheduler", client.scheduler.address, "--chunk-bytes", "500", "--json"]
    flags += ["--device", "simulated", "--strategy", "streamed"]
    record = json.loads(command("run", "p.py:scaled", "x.npy", "-o", "y.zarr", *flags).out)
    assert_same(dask.array.from_zarr("y.zarr").compute(), X * 2)
    assert sorted(record["workers"]) == addresses(client)
    assert (record["network_bytes"], record["crossings"]["bytes_up"]) == (0, X.nbytes)
    command("run", "p.py:turn", "y.zarr", "-o", "z.npy", *flags)
    assert_same(np.load("z.npy"), np.cumsum(np.cumsum(X * 2, 1), 0))
    (folder / "scheduler.json").write_text(json.dumps({"address": client.scheduler.address}))
    assert (
        "with 3 workers"
        in command("plan", "p.py:same", "x.npy", "--scheduler", "scheduler.json").out
    )
    for wrong in ("head", "tpc://127.0.0.1:1", "http://127.0.0.1:8787/status", "x.npy"):
        said = command("run", "p.py:same", "x.npy", "--scheduler", wrong, status=2)
        assert "is not a scheduler's" in said.err


def test_what_follows_from_a_guess_inside_one_task_is_then_known(on):
    reverse = rs.kernel(lambda x: x[::-1], returns=lambda x: x)
    assert_same(on(lambda x: double(reverse(flip(x))))(ROWS), 2 * ROWS[:, ::-1])
