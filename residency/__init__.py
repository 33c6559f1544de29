"""Run DAGs of NumPy/CuPy kernels so that data crosses the host-device link as seldom as it can."""

from residency import ndimage
from residency.core.crossings import Crossing, Crossings
from residency.core.errors import (
    ClusterError,
    DeviceError,
    InputError,
    KernelError,
    OptionError,
    OutOfMemoryError,
    PlanError,
    ResidencyError,
    TraceError,
    VerificationError,
)
from residency.core.namespaces import scipy, xp
from residency.core.spec import Spec
from residency.core.version import VERSION
from residency.graph.kernel import Kernel, kernel
from residency.pipelines.pipeline import Pipeline, pipeline
from residency.report.breakeven import Breakeven
from residency.report.comparison import Comparison
from residency.report.plan import Plan
from residency.report.run import Run
from residency.runtime.registry import release_memory

__version__ = VERSION

__all__ = [
    "Breakeven",
    "ClusterError",
    "Comparison",
    "Crossing",
    "Crossings",
    "DeviceError",
    "InputError",
    "Kernel",
    "KernelError",
    "OptionError",
    "OutOfMemoryError",
    "Pipeline",
    "Plan",
    "PlanError",
    "ResidencyError",
    "Run",
    "Spec",
    "TraceError",
    "VerificationError",
    "kernel",
    "ndimage",
    "pipeline",
    "release_memory",
    "scipy",
    "xp",
]
