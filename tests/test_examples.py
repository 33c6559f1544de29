"""Each example gives plain NumPy's or SciPy's answer, stays resident, and foresees its memory."""

import functools
import re
import runpy

import pytest

from tests.helpers import ROOT, python

#: Each example's pipeline, and its uploads and downloads.
EXAMPLES = {
    "tomography": ("reconstruct", 5, 1),
    "segmentation": ("find_objects", 1, 1),
    "deconvolution": ("richardson_lucy", 2, 1),
    "deconvolution_3d": ("deconvolve", 2, 8),
    "fm_radio": ("demodulate", 3, 1),
    "spikes": ("detect", 4, 3),
    "kmeans": ("kmeans", 1, 18),
    "heat": ("diffuse", 1, 1),
    "climate_anomalies": ("anomalies", 3, 2),
    "xarray_anomalies": ("anomalies", 3, 2),
}
SETTINGS = [{}, {"chunk_bytes": "256KiB"}, {"memory_limit": "4MiB"}]


@functools.cache
def load(name):
    example = runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    return example[EXAMPLES[name][0]], example["inputs"](), example["check"]


@pytest.mark.parametrize("setting", SETTINGS, ids=lambda setting: "".join(setting) or "default")
@pytest.mark.parametrize("name", EXAMPLES)
def test_on_a_device(name, setting, device):
    pipeline, inputs, check = load(name)
    pipeline = pipeline.options(strategy="streamed", device=device, **setting)
    run = pipeline.run(*inputs)
    estimate = run.plan.peak_device_bytes
    print(f"{name} {setting}: estimated {estimate}, observed {run.peak_device_bytes}")
    assert "match" in check(run.result, *inputs)
    has_plans = name == "deconvolution_3d"  # Room is set aside for them, which small ones leave.
    assert 0.9 <= estimate / run.peak_device_bytes <= (1.5 if has_plans else 1.3)
    if "memory_limit" in setting:
        assert run.peak_device_bytes <= 4 * 2**20
    else:
        assert (run.crossings.uploads, run.crossings.downloads) == EXAMPLES[name][1:]
        assert run.crossings.bytes_up < 1.02 * sum(each.nbytes for each in inputs)


@pytest.mark.parametrize("name", EXAMPLES)
def test_with_ordinary_imports(name):
    """The reference is then NumPy's and SciPy's alone, and the decorator gives the same."""
    source = (ROOT / "examples" / f"{name}.py").read_text(encoding="utf-8")
    assert not re.search("split=|halo=", source)
    source = source.replace("residency.numpy", "numpy").replace("from residency", "from scipy")
    exec(source, example := {"__name__": name})
    ours, inputs, _ = load(name)
    for pipeline in (ours, example[EXAMPLES[name][0]]):
        assert "match" in example["check"](pipeline(*inputs), *inputs)


@pytest.mark.parametrize("name", ["segmentation", "kmeans"])
def test_as_a_program(name):
    output = python(ROOT / "examples" / f"{name}.py")
    assert "match" in output and "results agree" in output
