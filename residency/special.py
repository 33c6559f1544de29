"""All of the names of `scipy.special`. Its ufuncs take symbolic values as they are."""

from typing import Any as _Any

from residency.ops.library import along as _along
from residency.trace.scipy_modules import mirror_scipy as _mirror_scipy


def _rule_for(function: _Any) -> _Any:
    is_along = function.__name__ in ("log_softmax", "logsumexp", "softmax")
    return _along(function) if is_along else None


_mirror_scipy(globals(), "special", _rule_for)
