"""The benchmark's own judgement, which needs no GPU and no clock."""

from xml.etree import ElementTree

import numpy as np
import pytest

from bench import publish, soak, standings
from bench.checking import WrongResultError
from bench.standings import Entry, Standings
from bench.workloads import LINK_BOUND
from residency.core.units import MIB
from tests.helpers import python


def raced(name, **others):
    times = {"FLOOR": 1, "ORDINARY": 1.25, "PINNED": 1.1, "RESIDENT": 20, **others}
    entries = {getattr(standings, who): vars(Entry([9, t, 0])) for who, t in times.items() if t < 9}
    entries |= {getattr(standings, who): vars(Entry([t])) for who, t in times.items() if t >= 9}
    return Standings.of(name, {"title": "", "uploaded": 1.0, "entries": entries})


def test_targets_are_judged_by_medians():
    found = [(round(ratio, 2), met) for _, ratio, met in raced("chain5", KEPT=2.5).targets()]
    assert found == [(1.25, True), (2.5, False), (1, True)]


def test_saved_tables_replace_those_in_a_page():
    peers = {"KEPT": 2, "STREAMS": 1.1, "RESIDENT_PINNED": 5, "DASK": 6}
    tables = publish.with_summaries({name: raced(name, **peers).rows() for name in LINK_BOUND})
    other = "<!-- stores -->\n| kept |\n<!-- end -->"
    page = publish.with_tables(f"<!-- headline -->\n| old |\n<!-- end -->\n\n{other}", tables)
    assert "old" not in page and other in page and "| Residency | 1,250 | 1,250 |" in page
    bars = ElementTree.fromstring(publish.chart(tables["headline"])).findall("{*}rect")[1:]
    assert [int(bar.get("width")) for bar in bars[:6]] == [70, 88, 140, 77, 350, 420]


def test_the_manual_gets_a_few_of_the_sizes():
    rows = [["µs", "auto", "NumPy", "CuPy"], *([f"2^{n}", str(n), "-", "9"] for n in range(8, 30))]
    assert publish.with_summaries({"sizes": rows})["sizes"][2] == ["2^16", "-", "9", "16"]


def test_a_loss_is_shown(capsys):
    assert raced("tomography", JAX=1.2).report()
    (loss,) = (line for line in capsys.readouterr().out.splitlines() if "beats" in line)
    assert standings.JAX in loss


def test_a_short_soak_meets_faults_and_stays_right(device, ctrl_c_raises):
    soaking = soak.Soak(device, [4 * MIB])
    for seed in range(24):
        soaking.run_one(seed)
    soaking.check()
    assert soaking.outcomes.total() == 24 and len({kind for kind, _ in soaking.outcomes}) >= 4


def test_the_soak_notices_a_wrong_result(monkeypatch):
    drifting = ("chain5", lambda x: x + np.float32(type(x) is np.ndarray))
    monkeypatch.setattr(soak, "PROGRAMS", {"drifting": drifting})
    monkeypatch.setattr(soak, "FAULTS", {})
    soaking = soak.Soak("simulated", [MIB])
    with pytest.raises(WrongResultError):
        soaking.run_one(0)
        soaking.check()


def test_every_benchmark_can_be_named():
    assert "overhead" in python("-m", "bench", "--help")
