"""chain5 on an input that is already on the device, beside unfused CuPy and torch.compile."""

import importlib.util

from bench.checking import in_blocks, judged
from bench.workloads import WORKLOADS, plain_chain5


def measure(nbytes):
    import cupy as cp

    workload = WORKLOADS["chain5"]
    x = cp.asarray(workload.arguments(nbytes)[0])
    expected, pipeline = plain_chain5(x), workload.pipeline(output="device")

    def finished(function, argument):
        def call():
            result = function(argument)
            cp.cuda.Device().synchronize()
            return result

        return call

    def check(result):
        assert cp.allclose(cp.from_dlpack(result), expected, atol=1e-5)

    contenders = {
        "Residency": finished(pipeline, x),
        "CuPy, unfused": finished(plain_chain5, x),
    }
    if importlib.util.find_spec("torch"):
        import torch

        def chain5(x):
            x = torch.tanh(torch.log1p(torch.sqrt(torch.abs(1.5 * x + 0.25))))
            return x * x - 0.5

        contenders["torch.compile"] = finished(torch.compile(chain5), torch.from_dlpack(x))
    times = in_blocks(contenders, check)
    gain = times["CuPy, unfused"] / times["Residency"]
    targets = [("5× faster than unfused CuPy", gain, gain >= 5)]
    if "torch.compile" in times:
        lag = times["Residency"] / times["torch.compile"]
        targets.append(("within 1.3× of torch.compile", lag, lag <= 1.3))
    print(f"\nchain5 on the device{'' if len(targets) > 1 else ' (PyTorch is not installed)'}\n")
    return judged([["", "ms"], *([name, f"{1e3 * t:.2f}"] for name, t in times.items())], targets)
