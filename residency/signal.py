"""All of the names of `scipy.signal`. Its filters and transforms work out their own cuts."""

from residency.ops.signals import rule_for as _rule_for
from residency.trace import drop_ins as _drop_ins

_drop_ins.mirror(globals(), "scipy.signal", _drop_ins.scipys("signal", _rule_for))
