"""A symbolic value's `flags`."""

from __future__ import annotations

from typing import Any

from residency.trace import causes


class Flags:
    """`writeable` and `owndata` belong to one symbol. The others are those of its real array."""

    def __init__(self, symbol: Any) -> None:
        self._symbol = symbol

    @property
    def writeable(self) -> bool:
        return not self._symbol._is_read_only and all(x.is_writable for x in self._symbol._views)

    @writeable.setter
    def writeable(self, value: bool) -> None:
        self._symbol.setflags(value)

    @property
    def owndata(self) -> bool:
        return bool(self._symbol._ask_if_owner())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real(), name)

    def __getitem__(self, key: str) -> Any:
        if key in ("O", "OWNDATA"):
            return self.owndata
        return self.writeable if key in ("W", "WRITEABLE") else self._real()[key]

    def __setitem__(self, key: str, value: bool) -> None:
        self._symbol.setflags(value if key in ("W", "WRITEABLE") else None)

    def __repr__(self) -> str:
        return repr(self._real())

    def _real(self) -> Any:
        return self._symbol._real(causes.real_array(".flags")).flags
