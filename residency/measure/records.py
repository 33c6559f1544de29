"""CUPTI's activity records, as copies and page events."""

from __future__ import annotations

from typing import Any, NamedTuple

from residency.core.copies import PageEvent, PageEventKind, Way

_WAYS: dict[str, Way] = {"HTOD": "up", "HTOA": "up", "DTOH": "down", "ATOH": "down"}
_WAYS |= dict.fromkeys(("DTOD", "DTOA", "ATOD", "ATOA", "PTOP"), "within")
PAGE_COUNTERS: dict[str, PageEventKind] = {
    "BYTES_TRANSFER_HTOD": "up",
    "BYTES_TRANSFER_DTOH": "down",
    "CPU_PAGE_FAULT_COUNT": "CPU fault",
    "GPU_PAGE_FAULT": "GPU fault",
    "THRASHING": "thrashing",
}


class CopyRecord(NamedTuple):
    call: int
    """CUPTI's number for the driver's call. They rise."""
    direction: Way
    nbytes: int
    seconds: float
    pinned: bool


def read(cupti: Any, record: Any) -> CopyRecord | PageEvent | None:
    """A record is valid only until its buffer is given back, so its fields are copied."""
    kinds = cupti.ActivityKind
    if record.kind == kinds.UNIFIED_MEMORY_COUNTER:
        kind = PAGE_COUNTERS.get(cupti.ActivityUnifiedMemoryCounterKind(record.counter_kind).name)
        # The value of a fault on the CPU is its program counter.
        amount = 1 if kind == "CPU fault" else int(record.value)
        return kind and PageEvent(kind, int(record.address), amount, _seconds(record))
    if record.kind not in (kinds.MEMCPY, kinds.MEMCPY2):
        return None
    way = _WAYS.get(cupti.ActivityMemcpyKind(record.copy_kind).name)
    pinned = cupti.ActivityMemoryKind.PAGEABLE not in (record.src_kind, record.dst_kind)
    return way and CopyRecord(
        int(record.correlation_id), way, int(record.bytes), _seconds(record), pinned
    )


def _seconds(record: Any) -> float:
    """A record that was flushed before it was complete has no times."""
    return max(int(record.end) - int(record.start), 0) / 1e9 if record.start else 0.0
