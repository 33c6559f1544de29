"""Each example gives plain NumPy's or SciPy's answer, stays resident, and foresees its memory."""

import functools
import runpy

import pytest

from tests.helpers import ROOT, python

#: Each example's pipeline, and its uploads and downloads.
EXAMPLES = {
    "tomography": ("reconstruct", 4, 1),
    "segmentation": ("find_objects", 1, 1),
    "deconvolution": ("richardson_lucy", 2, 1),
    "fm_radio": ("demodulate", 3, 1),
    "climate_anomalies": ("anomalies", 3, 2),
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
    estimate = pipeline.plan(*inputs).peak_device_bytes
    run = pipeline.run(*inputs)
    print(f"{name} {setting}: estimated {estimate}, observed {run.peak_device_bytes}")
    assert "match" in check(run.result, *inputs)
    assert 0.9 <= estimate / run.peak_device_bytes <= 1.3
    if "memory_limit" in setting:
        assert run.peak_device_bytes <= 4 * 2**20
    else:
        assert (run.crossings.uploads, run.crossings.downloads) == EXAMPLES[name][1:]


@pytest.mark.parametrize("name", EXAMPLES)
def test_as_a_program(name):
    output = python(ROOT / "examples" / f"{name}.py")
    assert "match" in output and "results agree" in output


@pytest.mark.parametrize("name", ["segmentation", "fm_radio", "climate_anomalies"])
def test_the_declarations_verify(name, device):
    pipeline, inputs, _ = load(name)
    assert pipeline.options(device=device).verify(*inputs) is None
