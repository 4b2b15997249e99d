"""Large models on small cards: the allocator's peak on the emulated GPU, with data, a validation and a sample.

Each case gives only the card's memory and the flags that are shown. The planner chooses the rest.
`python benchmarks/small_cards.py [NUMBER ...]` also updates docs/small-cards.json, which the tests read.
"""

import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from launchers.trace import trace
from recipes.estimate.passes import microbatches
from recipes.estimate.state import swapped_bytes
from recipes.estimate.step_time import host_bytes_per_second, step_time
from recipes.files.atomic import write_json
from recipes.spec.devices import GB, devices
from recipes.spec.options import as_typed
from recipes.spec.plan import TO_FIT
from tests.gpu.small_cards import CASES, MOST_MISS, TRACED, recipe_for, write_data


def main(numbers: list[str]) -> int:
    columns = "plan", "card, GB", "chosen", "peak (emulated)", "estimate", "miss", "swapped in, GB a micro batch"
    columns += "seconds of those copies (modelled)", "seconds of kernels (modelled)"
    print(f"| {' | '.join(columns)} |\n" + "| --- " * len(columns) + "|")
    missed = False
    with tempfile.TemporaryDirectory() as home:
        write_data(Path(home))
        for name in [list(CASES)[int(number) - 1] for number in numbers] or CASES:
            (recipe := recipe_for(name, Path(home))).check()
            found, swapped = trace(recipe), 2 * swapped_bytes(recipe, 0)
            chosen = [as_typed(*each) for each in recipe.settings.items() if recipe.implied_by(each[0]) == TO_FIT]
            miss, memory = found.estimated_peak_bytes / found.peak_bytes - 1, recipe.hardware.gpu_memory_gb
            device = devices()[recipe.hardware.gpu]
            seconds = step_time(recipe, device).compute / microbatches(recipe)
            cells = name, f"{memory:g}", f"`{' '.join(chosen)}`", f"{found.peak_bytes / GB:.1f}"
            cells += f"{found.estimated_peak_bytes / GB:.1f}", f"{miss:+.1%}", f"{swapped / GB:.1f}"
            cells += f"{swapped / host_bytes_per_second(device):.2f}", f"{seconds:.2f}"
            print(f"| {' | '.join(cells)} |", flush=True)
            missed |= found.peak_bytes > memory * GB or abs(miss) > MOST_MISS
            stored = json.loads(TRACED.read_text()) | {
                name: {"chosen": chosen, "tensor_bytes": found.tensor_bytes, "peak_bytes": found.peak_bytes}
            }
            write_json(TRACED, stored)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
