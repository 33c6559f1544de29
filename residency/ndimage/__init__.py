"""All of the names of `scipy.ndimage`. Its filters work out their own halos."""

from residency.ndimage.filters import *  # noqa: F403
from residency.ndimage.rules import rule_for as _rule_for
from residency.trace.scipy_modules import mirror_scipy as _mirror_scipy

_mirror_scipy(globals(), "ndimage", _rule_for)
