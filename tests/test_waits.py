"""Every wait in the conveyor is needed, and the simulated device notices when one is missing.

Each case compiles the conveyor with one waiting statement taken out. The statements are found in
the source, so a new wait is covered without a change here.
"""

import ast
import inspect
import sys
import types
from dataclasses import replace

import pytest

import residency as rs
from residency.devices.simulated import RaceError, SimulatedDevice
from residency.runtime import conveyor, on_device, relaying, staging
from residency.runtime.device_context import DeviceContext
from residency.runtime.threads import Job
from tests.helpers import RELAYED, TINY, add_one, along_columns, along_rows, check, double, numbers

WAITING = {"wait", "synchronize", "join", "join_all"}
#: The waits with these names guard no memory, and test_relay.py has a test for each.
FOR_PACE = ("_MOST_PENDING", "_UNCUT")


def is_wait(node):
    if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)):
        return False
    function = node.value.func
    return getattr(function, "attr", getattr(function, "id", None)) in WAITING


WAITS = [
    pytest.param(module, node.lineno, id=f"{module.__name__.split('.')[-1]}:{ast.unparse(node)}")
    for module in (conveyor, staging, relaying)
    for node in ast.walk(ast.parse(inspect.getsource(module)))
    if is_wait(node) and not any(name in ast.unparse(node) for name in FOR_PACE)
]


class PromptJob(Job):
    """Its work is over before its thread goes on, unknown to that thread's clock.

    So a race with it is seen whatever the timing.
    """

    def __init__(self, *args):
        super().__init__(*args)
        self.future.exception()


def rebuild(monkeypatch, module, line):
    """Put a copy of the conveyor in place, without the statement at `line` of `module`."""

    class Remover(ast.NodeTransformer):
        def visit_Expr(self, node):
            return ast.copy_location(ast.Pass(), node) if node.lineno == line else node

    for original in (relaying, staging, conveyor):
        tree = ast.parse(inspect.getsource(original))
        copy = types.ModuleType(original.__name__)
        monkeypatch.setitem(sys.modules, original.__name__, copy)
        tree = Remover().visit(tree) if original is module else tree
        exec(compile(tree, original.__file__, "exec"), vars(copy))
    monkeypatch.setattr(on_device, "Conveyor", copy.Conveyor)
    monkeypatch.setattr(sys.modules[staging.__name__], "Job", PromptJob)


def exercise():
    x = numbers(24, 64)
    unpooled = [replace(each, pool_bytes=0) for each in (TINY, replace(TINY, slots=8), RELAYED)]
    for tuning in (TINY, *unpooled):
        for work in (lambda x: double(add_one(x)), lambda x: along_columns(along_rows(x))):
            context = DeviceContext(SimulatedDevice(), tuning)
            check(work, x, strategy="streamed", device=context, chunk_bytes=1024)


def test_the_intact_conveyor_passes(monkeypatch):
    rebuild(monkeypatch, conveyor, line=0)
    exercise()


def test_the_waits_are_found():
    assert len(WAITS) >= 10


@pytest.mark.parametrize(("module", "line"), WAITS)
def test_removing_a_wait_is_a_race(monkeypatch, module, line):
    rebuild(monkeypatch, module, line)
    with pytest.raises(RaceError):
        exercise()


def test_copies_overlap_in_the_model():
    """No wait is stronger than it need be: both directions of the link are busy at once."""
    pipeline = rs.pipeline(lambda x: double(add_one(x)), device="simulated")
    x = numbers(2**25)
    whole, streamed = (pipeline.options(strategy=s).run(x) for s in ("resident", "streamed"))
    assert whole.modelled and streamed.seconds < 0.6 * whole.seconds
