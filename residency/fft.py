"""All of the names of `scipy.fft`. A transform is cut along the axes that it leaves alone."""

from residency.ops.transforms import rule_for as _rule_for
from residency.trace import drop_ins as _drop_ins

_drop_ins.mirror(globals(), "scipy.fft", _drop_ins.scipys("fft", _rule_for))
