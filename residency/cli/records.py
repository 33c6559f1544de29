"""Plans, runs and tables as plain data, for `--json`."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from residency.core.crossings import Crossings
from residency.report.audit import Audit
from residency.report.breakeven import Breakeven
from residency.report.comparison import Comparison
from residency.report.plan import Plan
from residency.report.run import Run

#: Keys are only ever added within a version.
VERSION = 1

Record = dict[str, Any]

_PROFILE = (
    *("seconds", "copy_in", "kernel", "copy_out", "waiting", "staging", "file_io", "cpu_kernel"),
    *("up_rate", "down_rate", "link_rate", "hidden_copying", "hidden_compute", "bound", "remedy"),
)


def of_plan(plan: Plan) -> Record:
    return {
        "strategy": plan.strategy,
        "placement": plan.placement,
        "crossings": _crossings(plan.crossings),
        "naive_crossings": _crossings(plan.naive_crossings),
        **_fields(plan, "peak_device_bytes", "seconds", "bound", "most_gain"),
    }


def of_run(run: Run) -> Record:
    return {
        "crossings": _crossings(run.crossings),
        **_fields(run, "seconds", "modelled", "peak_device_bytes"),
        "plan": of_plan(run.plan),
        "profile": run.profile and _fields(run.profile, *_PROFILE),
        "audit": run.audit and of_audit(run.audit),
        "network_bytes": run.network_bytes,
        "workers": {
            address: {
                "crossings": _crossings(worker.crossings),
                **_fields(worker, "slabs", "network_bytes", "peak_device_bytes"),
            }
            for address, worker in run.workers.items()
        },
    }


def of_comparison(table: Comparison) -> Record:
    rows = {
        name: {
            "crossings": _crossings(row.crossings),
            **_fields(row, "seconds", "peak_device_bytes"),
        }
        for name, row in table.items()
    }
    return {"strategies": rows, "modelled": table.modelled}


def of_breakeven(sweep: Breakeven) -> Record:
    points = list(map(dataclasses.asdict, sweep))
    return {"points": points, **_fields(sweep, "crossover", "predicted_crossover", "modelled")}


def of_audit(audit: Audit) -> Record:
    totals = ("crossings", "avoidable", "bytes_up", "bytes_down", "bytes_within", "seconds")
    return {
        **_fields(audit, *totals, "modelled"),
        "lines": [dataclasses.asdict(each) | {"line": str(each.line)} for each in audit.lines],
        "findings": [
            dataclasses.asdict(each) | {"lines": list(map(str, each.lines))}
            for each in audit.findings
        ],
        "paging": audit.paging and dataclasses.asdict(audit.paging),
    }


def plain(value: Any) -> Any:
    """What JSON has no form for becomes text."""
    if isinstance(value, np.ndarray | np.generic):
        value = (value if value.dtype.kind in "biuf" else value.astype(str)).tolist()
    if isinstance(value, list):
        return list(map(plain, value))
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_number or value is None else str(value)


def _crossings(crossings: Crossings) -> Record:
    counts = _fields(crossings, "count", "uploads", "downloads", "bytes_up", "bytes_down", "copies")
    return {**counts, "records": list(map(dataclasses.asdict, crossings))}


def _fields(holder: object, *names: str) -> Record:
    return {name: getattr(holder, name) for name in names}
