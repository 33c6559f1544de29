"""All of the names of `scipy.fft`. A transform is cut along the axes that it leaves alone."""

from residency.ops.transforms import rule_for as _rule_for
from residency.trace.scipy_modules import mirror_scipy as _mirror_scipy

_mirror_scipy(globals(), "fft", _rule_for)
