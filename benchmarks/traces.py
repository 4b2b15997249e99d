"""The estimate beside the allocator's peak on the emulated GPU, for every full preset in its default layout.

`python benchmarks/traces.py [PRESET ...]` also updates docs/traced-peaks.json, which the tests hold the estimate to.
"""

import json
import sys
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from launchers.trace import trace
from recipes.estimate import step_time
from recipes.files.atomic import write_json
from recipes.spec.devices import BUILT_IN, GB, PRESET_GPU
from tests.gpu.test_trace import CASES, MOST_HIGH, MOST_LOW, TRACED, name_of
from tests.helpers import recipe_of


def main(names: list[str]) -> int:
    if unknown := set(names) - {model for _, model, _ in CASES}:
        print(f"{min(unknown)} is not a full preset", file=sys.stderr)
        return 2
    columns = (
        "plan",
        "recompute",
        "tensors, GB",
        "peak (emulated)",
        "estimate",
        "miss",
        "seconds (modelled)",
        "the search's",
    )
    print(f"| {' | '.join(columns)} |\n" + "| --- " * len(columns) + "|")
    stored, missed = json.loads(TRACED.read_text()), False
    for family, model, options in (case for case in CASES if case[1] in names or not names):
        recipe = recipe_of(family, model, **options)
        with mock.patch.object(step_time, "BLOCK_SECONDS", 0):  # a trace takes the host to be always ahead
            searched = step_time.step_time(recipe, BUILT_IN[PRESET_GPU]).total
        found, name = trace(recipe), name_of(model, options)
        miss, seconds = found.estimated_peak_bytes / found.peak_bytes - 1, found.work.modelled_seconds
        sizes = [f"{each / GB:.1f}" for each in (found.tensor_bytes, found.peak_bytes, found.estimated_peak_bytes)]
        cells = f"`{name}`", recipe.memory.recompute, *sizes, f"{miss:+.1%}", f"{seconds:.2f}"
        print(f"| {' | '.join(cells)} | {searched / seconds - 1:+.0%} |", flush=True)
        missed |= not -MOST_LOW <= miss <= MOST_HIGH
        stored["plans"][name] = {key: getattr(found, key) for key in ("tensor_bytes", "reserved_bytes", "peak_bytes")}
        stored["plans"][name]["modelled_seconds"] = round(seconds, 4)
        write_json(TRACED, stored)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
