"""choose a batch size from measured peaks"""

from pathlib import Path
from typing import Any

from perf_scripts.planning.parser import Parser
from perf_scripts.sizing.fit import fit
from perf_scripts.sizing.observations import readings_in
from perf_scripts.sizing.settings import Sizing, doubts
from recipes.spec.devices import size
from recipes.spec.faults import RecipeError, plural, refusal, table
from recipes.spec.options import accept, make_part, options_of


def run(arguments: list[str], report: dict[str, Any]) -> None:
    parser = Parser("size", __doc__, {"sizing": options_of(Sizing)})
    command = parser.command(arguments)
    given, faults = accept(parser.options, command.values, "size")
    if command.faults + faults:
        raise RecipeError(command.faults + faults)
    sizing = make_part(Sizing, given)
    if not (sizing.observations and (capacity := sizing.capacity_bytes)):
        raise refusal("usage", "size needs --observations and --capacity", "see megarecipes size --help")
    line = fit(readings_in(Path(sizing.observations), sizing.name))
    if not (batch_size := sizing.rounding.down(line.largest_within(capacity))):
        needs = f"a batch of {sizing.batch_multiple} needs {size(line.bytes_at(sizing.batch_multiple))}"
        message = f"no batch with that rounding fits {size(capacity)}; {needs}"
        raise refusal("auto-batch", message, "raise --capacity, or lower --batch-multiple")
    warnings = doubts(line, batch_size)
    report |= {
        "batch_size": batch_size,
        "predicted_bytes": round(line.bytes_at(batch_size)),
        "extrapolated": line.extrapolates(batch_size),
        "left_out": [{**reading._asdict(), "reason": reason} for reading, reason in line.left_out],
        "warnings": [warning.as_json() for warning in warnings],
    }
    print(f"batch_size {batch_size}, predicted to take {size(line.bytes_at(batch_size))} of {size(capacity)}")
    print(f"  {size(line.intercept)} and {size(line.slope)} a sample, fitted to {plural(len(line.used), 'reading')}")
    if warnings:
        print(f"\n{table(warnings)}")
