"""`residency run`, `plan`, `compare`, `verify` and `breakeven`: arguments, results and errors."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import pytest

from residency.cli import main
from tests.commands import X, left
from tests.helpers import ROOT, assert_same, python


def test_inputs_in_order_by_name_and_plain(command, device):
    np.save("dark.npy", X[0])
    flags = ["--device", device, "--strategy=streamed", "--chunk-bytes", "1k", "--no-fuse"]
    said = command(
        "run", "p.py:clean", "x.npy", *flags, "gain=-2.5", "dark=dark.npy", "-o", "y.npy"
    )
    assert_same(np.load("y.npy"), (X - X[0]) * np.float32(-2.5))
    assert "written to y.npy" in said.out and "observed" in said.out and said.err == ""
    command("run", "p.py:clean", "x.npy", "dark.npy", "-30e-1", "-o", "y.npy", "--force")
    assert_same(np.load("y.npy"), (X - X[0]) * -3)


@pytest.mark.parametrize(
    ("word", "value"),
    [
        ("value=1", 1),
        ("value=007", 7),
        ("value=1e-3", 1e-3),
        ("value=-inf", -np.inf),
        ("value=false", False),
        ("value=None", None),
        ("value=3,3", (3, 3)),
        ("value=[1, 2.5]", [1, 2.5]),
        ("value=reflect", "reflect"),
        ("value='x.npy'", "x.npy"),
        ("value=", ""),
        ("text=12", "12"),
        ("text=x.npy", "x.npy"),
        ("--param=value=x.npy", "x.npy"),
    ],
)
def test_a_plain_parameter(word, value, command):
    said = command("run", "p.py:echo", "x.npy", word, "--json")
    assert json.loads(said.out)["results"][word.startswith("text") + 1]["value"] == repr(value)


def test_json_for_each_command(command, device):
    def record(*words):
        found = json.loads(command(*words, "--json", "--device", device).out)
        assert (found["format"], found["command"]) == (1, words[0])
        return found

    run = record("run", "p.py:noisy", "x.npy", "-o", "y.npy", "--strategy", "streamed")
    assert (run["crossings"]["count"], run["crossings"]["bytes_up"]) == (2, X.nbytes)
    assert run["modelled"] == (device == "simulated")
    described = {"name": "result", "file": "y.npy", "shape": list(X.shape), "dtype": "float32"}
    assert run["results"] == [described]
    plan = record("plan", "p.py:noisy", "uint8[1024, 1024,1024]", "--strategy", "naive")
    assert plan["crossings"]["bytes_up"] == 2**30 and set(plan["placement"].values()) == {"gpu"}
    assert record("compare", "p.py:noisy", "x.npy")["strategies"]["cpu"]["crossings"]["count"] == 0
    assert record("verify", "p.py:noisy", "x.npy")["passed"]
    points = record("breakeven", "p.py:noisy", "x.npy", "--sizes", "480,  4.8kB,9600,1e5")["points"]
    assert [point["nbytes"] for point in points] == [480, 4800, 9600, 99840]
    failed = json.loads(command("run", "p.py:noisy", "absent.npy", "--json", status=1).out)
    assert "absent.npy does not exist" in failed["error"]["message"]


def test_text_for_each_command(command):
    assert "Nothing crosses" in command("plan", "p.py:turn", "x.npy", "--strategy", "cpu").out
    assert "speed-up over naive" in command("compare", "p.py:turn", "x.npy").out
    assert "Every kernel agrees" in command("verify", "p.py:turn", "x.npy").out
    assert "wrong (p.py:" in command("verify", "p.py:mistaken", "x.npy", status=1).err
    command("verify", "p.py:mistaken", "x.npy", "--atol", "1e9")
    assert "100%" in command("run", "p.py:turn", "x.npy", "-o", "y.npy", "--progress").err


def test_without_an_output_small_results_are_shown(command):
    said = command("run", "p.py:several", "x.npy")
    assert "not saved" in said.err and str(float(X.max())) in said.out
    assert left() == {"p.py", "x.npy"}


@pytest.mark.parametrize(
    ("outputs", "found"),
    [
        (["a.npy", "b.npy", "c.npy"], lambda: [np.load(f"{name}.npy") for name in "abc"]),
        (["all.npz"], lambda: [np.load("all.npz")[name] for name in ("low", "high", "top")]),
        (["a.h5:/g"], lambda: [h5py.File("a.h5")[f"g/{n}"][()] for n in ("low", "high", "top")]),
        (
            ["top=t.npy", "high=a.h5:/h", "low=a.h5"],
            lambda: [h5py.File("a.h5")["low"][()], h5py.File("a.h5")["h"][()], np.load("t.npy")],
        ),
    ],
)
def test_several_results(outputs, found, command):
    command("run", "p.py:several", "x.npy", *(f"--output={each}" for each in outputs))
    assert_same(found(), [X - 1, X + 1, X.max()])


def test_results_that_are_known_only_later(command):
    command("run", "p.py:unknown", "x.npy", "-o", "y.npz")
    assert_same(dict(np.load("y.npz")), {"0": X[X > 4], "1/0": X[0], "1/1": np.array(3)})
    command("run", "p.py:pair", "x.npy", "-o", "a.npy", "-o", "b.npy")
    assert_same([np.load("a.npy"), np.load("b.npy")], [X[0], np.array(3)])
    assert "being no array: 1" in command("run", "p.py:odd", "x.npy", "-o", "c.npz", status=1).err
    assert_same(dict(np.load("c.npz")), {"0": X + 1})
    command("run", "p.py:odd", "x.npy", "-o", "c.h5:/g", "--chunk-bytes=500", status=1)
    assert_same(h5py.File("c.h5")["g/0"][()], X + 1)


@pytest.mark.parametrize(
    ("words", "status", "text"),
    [
        ("absent.py:f x.npy", 2, "absent.py is not a Python file that exists"),
        ("x.npy p.py:turn", 2, "Name the file and the pipeline first"),
        ("p.py:trun x.npy", 2, "Did you mean 'turn'?"),
        ("p.py x.npy", 2, "needs a name"),
        ("p.py:clean x.npy", 2, "missing a required argument: 'dark'"),
        ("p.py:turn x.npy x.npy", 2, "too many positional arguments"),
        ("p.py:clean x.npy drak=x.npy", 2, "Did you mean 'dark'?"),
        ("p.py:clean x.npy dark=x.npy dark=x.npy", 2, "given twice"),
        ("p.py:clean x.npy x.npy gain=1,5", 2, "decimal comma"),
        ("p.py:clean x.npy x.npy gain=big", 2, "Give a number"),
        ("p.py:turn 3", 2, "None of the inputs"),
        ("p.py:turn x.npy --memory-limit 1,5GB", 2, "ambiguous"),
        ("p.py:turn x.npy --strategy fast", 2, "no strategy 'fast'"),
        ("p.py:turn x.npy --scratch absent", 2, "not a folder"),
        ("p.py:turn x.npy --device cuda:99", 1, "not available"),
        ("p.py:turn y", 1, "y does not exist"),
        ("p.py:turn p.py", 1, "cannot be told from its name"),
        ("p.py:turn float32[3,3]", 2, "with no data"),
        ("p.py:clean x.npy dark=darks", 1, "dark=darks was taken as text"),
        ("p.py:flagged x.npy invert=no", 2, "Give true or false"),
        ("p.py:forgetful x.npy -o y.npy", 2, "no array or number to write to y.npy"),
        ("p.py:other x.npy -o y.npy", 1, "no array or number to write to y.npy"),
        ("p.py:turn x.npy -o y.png", 1, "cannot be told from its name"),
        ("p.py:turn x.npy -o absent/y.npy", 1, "no folder that can be written to"),
        ("p.py:turn x.npy -o x.npy", 1, "Add --force"),
        ("p.py:turn x.npy -o y.npy:name", 1, "only one array"),
        ("p.py:several x.npy -o y.npy", 2, "as in -o low=y.npy"),
        ("p.py:several x.npy -o a.npy -o b.npy", 2, "2 outputs for these results: low, high, top"),
        ("p.py:several x.npy -o hihg=y.npy", 2, "Did you mean 'high'?"),
        ("p.py:several x.npy -o low=y.npy -o high=y.npy", 2, "clashes"),
        ("p.py:several x.npy -o low=y.npy -o z.npy", 2, "Name all, or none"),
        ("p.py:several x.npy -o top=y.tif", 1, "y.tif cannot hold float32[]"),
        ("p.py:failing x.npy -o y.npy", 1, "1 // 0"),
    ],
)
def test_a_mistake_gets_a_message_and_leaves_nothing(words, status, text, command):
    said = command("run", *words.split(), status=status)
    assert text in said.err and "Traceback" not in said.err
    assert left() == {"p.py", "x.npy"} and (np.load("x.npy") == X).all()


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("def f(x:\n", "bad.py:1: SyntaxError"),
        ("\nimport absent_module\n", "bad.py:2: import absent_module"),
        ("raise SystemExit(0)", "exits when it is imported"),
    ],
)
def test_a_fault_in_the_file_names_its_line(source, text, command):
    Path("bad.py").write_text(source)
    assert text in command("plan", "bad.py:f", "x.npy", status=1).err


def test_a_traceback_on_request(command):
    with pytest.raises(ZeroDivisionError):
        command("run", "p.py:failing", "x.npy", "--traceback")


def test_a_file_with_one_pipeline_and_a_neighbour(command):
    Path("code").mkdir()
    Path("code/its_neighbour.py").write_text("STEP = 2")
    Path("its_neighbour.py").write_text("STEP = 100")
    sys.path.insert(0, os.getcwd())
    for factor in (3, 4):
        Path("code/random.py").write_text(
            "import residency as rs, its_neighbour\n"
            f"only = rs.pipeline(lambda x: x * {factor} + its_neighbour.STEP)\n"
            "if __name__ == '__main__': 1 / 0"
        )
        command("run", "code/random.py", "x.npy", "-fo", "y.npy")
        assert_same(np.load("y.npy"), X * factor + 2)


@pytest.mark.parametrize("words", [[], ["run"], ["plan"], ["compare"], ["verify"], ["breakeven"]])
def test_help_has_examples(words, capsys):
    for flags, status in ((["--help"], 0), (["--no-such-flag"], 2)):
        with pytest.raises(SystemExit) as caught:
            main([*words, *flags])
        assert caught.value.code == status
    assert f"examples:\n  residency {''.join(words)}" in capsys.readouterr().out


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_kill_leaves_the_old_file_whole(number, folder):
    np.save("y.npy", np.arange(3))
    words = ["run", "p.py:slow", "x.npy", "-fo", "y.npy", "--chunk-bytes=1", "--strategy=cpu"]
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    with subprocess.Popen(
        [sys.executable, "-m", "residency", *words],
        env={**os.environ, "PYTHONPATH": path},
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and not Path("begun").exists():
            time.sleep(0.02)
        process.send_signal(number)
        Path("signalled").touch()
        said = process.communicate(timeout=60)[1]
    assert np.load("y.npy").tolist() == [0, 1, 2]
    if number != signal.SIGKILL:
        assert process.returncode == 128 + number and said.startswith("residency: Interrupted")
        assert left() == {"p.py", "x.npy", "y.npy", "begun", "signalled"}


def test_a_full_disk_leaves_the_old_file_whole(command):
    """No file may grow past 4,000 bytes."""
    np.save("small.npy", X[:1, :3, :3])
    np.save("noise.npy", np.random.default_rng(0).random((4, 32, 32)))
    outputs = ["y.npy", "y.npz", "y.h5", "y.zarr", "y.tif", "y/"]
    for output in outputs:
        command("run", "p.py:same", "small.npy", "-o", output)
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    code = f"""if True:
        import resource
        from residency.cli import main
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
        for output in {outputs}:
            assert main(["run", "p.py:same", "noise.npy", "-fo", output]) == 1, output
    """
    python("-B", "-c", code)
    assert before == {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
