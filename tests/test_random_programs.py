"""Random programs give NumPy's values and dtypes, however they are cut."""

import random

import numpy as np
import pytest

import residency as rs
import residency.numpy
from tests.helpers import assert_same
from tests.random_programs import random_program

#: The refusals that the manual states, where NumPy's own result depends on an order in memory.
AMBIGUOUS = "may share its memory|others for the same memory|whose order in memory"


def is_as_numpy(seed, **options):
    """False if it is refused as ambiguous."""
    source, arguments = random_program(seed)
    plain, ours = {"np": np}, {"np": residency.numpy if seed % 2 else np}
    exec(source, plain), exec(source, ours)
    expected = plain["program"](*(changed := [x.copy() for x in arguments]))
    chunk_bytes = random.Random(seed).choice([1, 40, 150, 600, None])
    pipeline = rs.pipeline(ours["program"], mutates=True, chunk_bytes=chunk_bytes, **options)
    print(source, chunk_bytes)
    try:
        found = pipeline(*arguments)
    except rs.TraceError as error:
        assert any(words in str(error) for words in AMBIGUOUS.split("|"))
        return False
    assert_same([found, arguments], [expected, changed])
    return True


@pytest.mark.parametrize("first", range(0, 100, 25))
def test_in_chunks(first, chunked):
    assert sum(is_as_numpy(seed, **chunked) for seed in range(first, first + 25)) >= 18


@pytest.mark.parametrize("strategy", ["auto", "naive", "resident"])
def test_under_the_other_strategies(strategy, device):
    assert (
        sum(is_as_numpy(seed, strategy=strategy, device=device) for seed in range(100, 115)) >= 12
    )


def test_on_a_cluster(client, device):
    options = {"strategy": "streamed", "device": device, "client": client}
    assert sum(is_as_numpy(seed, **options) for seed in range(200, 208)) >= 6
