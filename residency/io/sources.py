"""`rs.open`: arrays that are read as a run needs them."""

from __future__ import annotations

from typing import Any

import numpy as np

from residency.core.errors import InputError
from residency.core.namespaces import is_a
from residency.core.spec import ARRAY_KINDS, HostArray


class Source:
    """An array that has not been read. Indexing it reads that part."""

    def __init__(self, origin: Any) -> None:
        self.origin = origin
        self.shape: tuple[int, ...] = tuple(origin.shape)
        self.dtype: np.dtype[Any] = origin.dtype
        self.ndim = len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self.origin[index])[()]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        return np.array(self.origin, dtype, copy=copy)

    def __repr__(self) -> str:
        return f"<source {self.dtype}[{','.join(map(str, self.shape))}]>"


def open_source(place: Any, raw: bool = False) -> Any:
    """The bare values of an xarray or pandas object. What is in a file stays there for now."""
    if is_a(place, "xarray", "Dataset"):
        arrays = place.data_vars.items()
        return {name: open_source(x) for name, x in arrays if x.dtype.kind in ARRAY_KINDS}
    if is_a(place, "xarray", "DataArray") or is_a(place, "xarray", "Variable"):
        return place.data if getattr(place, "variable", place)._in_memory else Source(place)
    if type(place).__module__.startswith("pandas") and hasattr(place, "to_numpy"):
        return place.to_numpy()
    if hasattr(place, "shape") and hasattr(place, "dtype"):
        return place
    raise InputError(
        f"rs.open takes an xarray or pandas object, and got a {type(place).__name__}.\n"
        "Open a file with its own library, and pass the array."
    )
