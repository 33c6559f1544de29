"""Recognizing the data of a copy, from the host's end of it.

An upload's data is there when its call begins. A download to pageable memory is complete when its
call returns. One to pinned memory is complete only once its stream has been waited for.
"""

from __future__ import annotations

import ctypes
import hashlib
import time
from dataclasses import dataclass

from residency.devices.driver import CudaDriver

#: Where the host's address and the stream are among the parameters of the driver's calls.
_TARGET, _SOURCE, _NBYTES, _STREAM = range(4)
_READABLE = ("pageable", "pinned")
#: Older downloads that nobody was seen to wait for stay unknown.
_MOST_UNSETTLED = 1024


@dataclass(slots=True)
class Content:
    """The host's end of one copy."""

    address: int
    nbytes: int
    stream: int | None
    """None if the call waits for the copy."""
    is_download: bool
    digest: bytes | None = None


class Digests:
    def __init__(self, driver: CudaDriver) -> None:
        self._driver = driver
        self._unsettled: dict[int, Content] = {}
        self.seconds = 0.0
        """What reading the data has taken."""

    def begin(self, function: str, parameters: int) -> Content | None:
        """`parameters` is the address of the call's. Only plain copies of one range are read."""
        name = function.removesuffix("_ptsz").removesuffix("_ptds").removesuffix("_v2")
        is_async = name.endswith("Async")
        if name.removesuffix("Async") not in ("cuMemcpy", "cuMemcpyHtoD", "cuMemcpyDtoH"):
            return None
        words = list((ctypes.c_uint64 * (3 + is_async)).from_address(parameters))
        target, source = (self._driver.kind_of(words[at]) for at in (_TARGET, _SOURCE))
        stream = words[_STREAM] if is_async else None
        if target in _READABLE and source == "device":
            stream = stream if target == "pinned" else None
            return Content(words[_TARGET], words[_NBYTES], stream, is_download=True)
        if not (source in _READABLE and target == "device"):
            return None
        content = Content(words[_SOURCE], words[_NBYTES], stream, is_download=False)
        self._read(content)
        # It may have been waited for through an event, which does not tell its stream.
        for address in {content.address, *list(self._unsettled)[-1:]}:
            if (earlier := self._unsettled.get(address)) and earlier.nbytes == content.nbytes:
                self._read_if_pinned(earlier)
        return content

    def end(self, content: Content) -> None:
        if content.is_download and content.stream is None:
            self._read(content)
        elif content.is_download:
            self._unsettled.pop(content.address, None)
            self._unsettled[content.address] = content
            for address in list(self._unsettled)[:-_MOST_UNSETTLED]:
                self._unsettled.pop(address, None)

    def settle(self, stream: int | None) -> None:
        """A stream has been waited for, or else all of them."""
        for address, content in list(self._unsettled.items()):
            if stream in (None, content.stream):
                self._unsettled.pop(address, None)
                self._read_if_pinned(content)

    def _read_if_pinned(self, content: Content) -> None:
        """It may have been freed since."""
        ends = content.address, content.address + content.nbytes - 1
        if all(self._driver.kind_of(end) == "pinned" for end in ends):
            self._read(content)

    def _read(self, content: Content) -> None:
        if content.address and content.nbytes:
            started = time.perf_counter()
            data = (ctypes.c_char * content.nbytes).from_address(content.address)
            content.digest = hashlib.sha1(data, usedforsecurity=False).digest()
            self.seconds += time.perf_counter() - started
