"""All of NumPy's names. Inside a pipeline, the functions that make arrays give symbolic values."""

from typing import TYPE_CHECKING

from residency.ops import creation as _creation
from residency.ops import drop_ins as _drop_ins

if TYPE_CHECKING:
    from numpy import *  # noqa: F403
else:
    from residency.numpy import fft as fft
    from residency.numpy import linalg as linalg

    _drop_ins.mirror(globals(), "numpy")
    globals().update(
        (each.__name__, _drop_ins.creator(each, rule))
        for each, rule in (_creation.CREATORS | _creation.RULES).items()
    )
