"""The quick estimate beside the trace, for every full preset, trained in full and with LoRA.

`python benchmarks/traces.py [PRESET ...]` also updates docs/traced-peaks.json, which the tests hold the estimate to.
"""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from launchers.trace import trace
from recipes.estimate.devices import GB
from recipes.files.atomic import write_json
from tests.helpers import FULL_PRESETS, recipe_of
from tests.training.test_trace import MOST_HIGH, MOST_LOW, TRACED, TUNINGS


def main(names: list[str]) -> int:
    if unknown := set(names) - {model for _, model in FULL_PRESETS}:
        print(f"{min(unknown)} is not a full preset", file=sys.stderr)
        return 2
    print("| preset | trained | traced, GB | estimated | miss |\n" + "| --- " * 5 + "|")
    stored, missed = json.loads(TRACED.read_text()), False
    for family, model in (each for each in FULL_PRESETS if each[1] in names or not names):
        for tuning, options in TUNINGS.items():
            found = trace(recipe_of(family, model, **options))
            traced, estimated = found.tensor_bytes, found.estimated_tensor_bytes
            miss = estimated / traced - 1
            print(f"| {model} | {tuning} | {traced / GB:.1f} | {estimated / GB:.1f} | {miss:+.1%} |", flush=True)
            missed |= not -MOST_LOW <= miss <= MOST_HIGH
            stored["presets"].setdefault(model, {})[tuning] = {"stage": found.stage, "tensor_bytes": traced}
            write_json(TRACED, stored)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
