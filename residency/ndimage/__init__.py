"""All of the names of `scipy.ndimage`. Its filters work out their own halos."""

from residency.ndimage.filters import *  # noqa: F403
from residency.ndimage.rules import rule_for as _rule_for
from residency.trace import drop_ins as _drop_ins

_drop_ins.mirror(globals(), "scipy.ndimage", _drop_ins.scipys("ndimage", _rule_for))
