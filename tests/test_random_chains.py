"""Seeded chains at random chunk sizes and memory limits, against plain NumPy."""

import logging

import pytest

import residency as rs
from tests.helpers import assert_same
from tests.random_chains import random_chain

SEEDS = range(80)


def run_checked(seed, caplog, scale=1, **options):
    chain, x, drawn = random_chain(seed)
    limit = drawn.pop("memory_limit", None)
    caplog.set_level(logging.INFO, "residency")
    while True:
        caplog.clear()
        try:
            run = rs.pipeline(chain, memory_limit=limit and limit * scale, **drawn, **options).run(
                x
            )
            break
        except (rs.PlanError, rs.OutOfMemoryError) as error:
            # The same run in the thinnest chunks, with no limit, shows what is enough.
            thinnest = rs.pipeline(chain, **drawn | options | {"chunk_bytes": 1}).run(x)
            enough = max(thinnest.peak_device_bytes, thinnest.plan.peak_device_bytes)
            assert limit * scale < enough and "memory_limit is" in str(error)
            limit *= 2
    assert_same(run.result, chain(x))
    assert limit is None or run.peak_device_bytes <= limit * scale
    if "ran out" not in caplog.text:
        assert sorted(map(repr, run.crossings)) == sorted(map(repr, run.plan.crossings))
    return run


@pytest.mark.parametrize("seed", SEEDS)
def test_on_a_device(seed, context, caplog):
    # A real card rounds each of these small arrays up to 512 bytes.
    scale = 1 if context.device.gpu.modelled else 4
    run_checked(seed, caplog, scale, strategy="streamed", device=context)


@pytest.mark.parametrize("seed", SEEDS)
def test_on_the_cpu(seed, caplog):
    run_checked(seed, caplog, strategy="cpu")


@pytest.mark.parametrize("strategy", ["naive", "resident", "auto"])
@pytest.mark.parametrize("seed", SEEDS[::8])
def test_under_the_other_strategies(seed, strategy, device, caplog):
    run_checked(seed, caplog, 4, strategy=strategy, device=device)
