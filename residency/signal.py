"""All of the names of `scipy.signal`. Its filters and transforms work out their own cuts."""

from residency.ops.signals import rule_for as _rule_for
from residency.trace.scipy_modules import mirror_scipy as _mirror_scipy

_mirror_scipy(globals(), "signal", _rule_for)
