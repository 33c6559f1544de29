"""Running one call under every strategy, and checking that the results agree."""

from __future__ import annotations

import statistics
from dataclasses import replace

from residency.api.agreement import Tolerance, check_agreement, on_host
from residency.api.running import run_call
from residency.core.errors import DeclarationError, PlanError
from residency.executor.call import Call
from residency.executor.options import Options
from residency.measure.laps import laps
from residency.planner.schedule import Strategy
from residency.report.comparison import Comparison, Measurement
from residency.report.run import Run

_STRATEGIES: tuple[Strategy, ...] = ("naive", "resident", "streamed", "cpu", "auto")
_MOST_REPEATS = 5
_SECONDS_OF_REPEATS = 1.0


def compare(call: Call) -> Comparison:
    call = call.on_some_device()
    operations = list(call.trace(fresh=True).operations.values())
    is_pure = all(op.traits.pure for op in operations)
    tolerance = Tolerance.of(v.spec.dtype for op in operations for v in (*op.inputs, *op.outputs))

    rows: dict[str, Measurement] = {}
    remarks: list[str] = []
    caveats: list[str] = []
    refusals: list[PlanError] = []
    reference: Run | None = None
    for strategy, options in _contenders(call.options).items():
        variant = replace(call, options=options.profiled())
        try:
            run = run_call(variant)
        except DeclarationError as error:
            first = f'"{reference.plan.strategy}" and ' if reference else ""
            raise DeclarationError(f'Strategies {first}"{strategy}" disagree: {error}') from None
        except PlanError as error:
            refusals.append(error)
            remarks.append(f'"{strategy}" did not run: {error}')
            continue
        if reference is None:
            reference = run
        elif is_pure:
            names = (reference.plan.strategy, strategy)
            same_sides = reference.plan.placement == run.plan.placement
            results = on_host(reference.result), on_host(run.result)
            caveats += check_agreement(names, *results, tolerance, same_sides=same_sides)
        row = Measurement(
            crossings=run.crossings,
            seconds=run.seconds,
            peak_device_bytes=run.peak_device_bytes,
            plan=run.plan,
            profile=run.profile,
        )
        del run  # Its memory goes back to the pool, as it would in a loop.
        rows[strategy] = row if reference.modelled else _timed(variant, row)
    if reference is None:
        raise refusals[-1]

    gpu = call.machine.gpu
    assert gpu is not None
    verdict = [f"The strategies' results agree{', except as noted below' * bool(caveats)}."]
    if not is_pure:
        verdict = ["The strategies' results were not compared, because a kernel has pure=False."]
    if call.options.strategy == "unified":
        remarks.append(
            "For managed memory, the bytes are those of the arrays, not of the pages moved."
        )
    if gpu.modelled:
        verdict.append("Crossings are observed. Times are modelled, not measured: no GPU ran.")
    remarks = [" ".join(verdict), *dict.fromkeys(caveats), *remarks]
    return Comparison(
        f"{call.title}\non {gpu.name}{reference.plan._beside}", rows, remarks, gpu.modelled
    )


def _contenders(options: Options) -> dict[str, Options]:
    """Managed memory takes part only if it was asked for."""
    found: dict[str, Options] = {name: replace(options, strategy=name) for name in _STRATEGIES}
    if options.strategy == "unified":
        found["unified"] = replace(options, prefetch=True)
        found["unified, on demand"] = replace(options, prefetch=False)
    return found


def _timed(call: Call, row: Measurement) -> Measurement:
    """With the median time of a few runs. The run that was checked has warmed them up."""
    call = replace(call, options=replace(call.options, progress=False, audit=False))
    bare = replace(call, options=replace(call.options, profile=False))
    seconds = statistics.median(
        laps(lambda: run_call(bare).seconds, _MOST_REPEATS, _SECONDS_OF_REPEATS)
    )
    is_worth_a_run = row.profile is not None and seconds < _SECONDS_OF_REPEATS
    profile = run_call(call).profile if is_worth_a_run else row.profile
    return replace(row, seconds=seconds, profile=profile)
