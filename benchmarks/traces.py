"""The estimate beside the allocator's peak on the emulated GPU, for every full preset in its default layout.

`python benchmarks/traces.py [PRESET ...]` also updates docs/traced-peaks.json, which the tests hold the estimate to.
"""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from launchers.trace import trace
from recipes.files.atomic import write_json
from recipes.spec.devices import GB
from tests.gpu.test_trace import CASES, MOST_HIGH, MOST_LOW, TRACED, name_of
from tests.helpers import recipe_of


def main(names: list[str]) -> int:
    if unknown := set(names) - {model for _, model, _ in CASES}:
        print(f"{min(unknown)} is not a full preset", file=sys.stderr)
        return 2
    print("| plan | tensors, GB | reserved | peak (emulated) | estimate | miss |\n" + "| --- " * 6 + "|")
    stored, missed = json.loads(TRACED.read_text()), False
    for family, model, options in (case for case in CASES if case[1] in names or not names):
        found, name = trace(recipe_of(family, model, **options)), name_of(model, options)
        figures = found.tensor_bytes, found.reserved_bytes, found.peak_bytes, found.estimated_peak_bytes
        miss = found.estimated_peak_bytes / found.peak_bytes - 1
        print(f"| `{name}` |", *(f"{each / GB:.1f} |" for each in figures), f"{miss:+.1%} |", flush=True)
        missed |= not -MOST_LOW <= miss <= MOST_HIGH
        stored["plans"][name] = {key: getattr(found, key) for key in ("tensor_bytes", "reserved_bytes", "peak_bytes")}
        stored["plans"][name]["modelled_seconds"] = round(found.work.modelled_seconds, 4)
        write_json(TRACED, stored)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
