"""Run DAGs of NumPy/CuPy kernels so that data crosses the host-device link as seldom as it can."""

from residency import fft, ndimage, numpy, signal, special, testing
from residency.api.pipeline import Pipeline, pipeline
from residency.core.crossings import Crossing, Crossings
from residency.core.errors import (
    ClusterError,
    DeviceError,
    FileError,
    HiddenCopyWarning,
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
from residency.executor.audits import audit
from residency.io.sources import open_source as open
from residency.report.audit import Audit
from residency.report.breakeven import Breakeven
from residency.report.comparison import Comparison
from residency.report.plan import Plan
from residency.report.profile import Profile
from residency.report.run import Run
from residency.runtime.registry import release_memory
from residency.trace.kernel import Kernel, kernel

__version__ = VERSION

__all__ = [
    "Audit",
    "Breakeven",
    "ClusterError",
    "Comparison",
    "Crossing",
    "Crossings",
    "DeviceError",
    "FileError",
    "HiddenCopyWarning",
    "InputError",
    "Kernel",
    "KernelError",
    "OptionError",
    "OutOfMemoryError",
    "Pipeline",
    "Plan",
    "PlanError",
    "Profile",
    "ResidencyError",
    "Run",
    "Spec",
    "TraceError",
    "VerificationError",
    "audit",
    "fft",
    "kernel",
    "ndimage",
    "numpy",
    "open",
    "pipeline",
    "release_memory",
    "scipy",
    "signal",
    "special",
    "testing",
    "xp",
]
