"""Samples a second on short chats: packed, padded to the batch's longest, and padded to the whole length."""

import random
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from recipes import llm
from recipes.spec.features.recording import past_warm_up
from tests.inputs import chat, write_lines
from tests.ranks import trained_in

SIDES = {"--pad-to-length": {"pad_to_length": True}, "--no-pack": {"pack": False}, "--pack": {"pack": True}}
SHARED = {"seq_length": 2048, "num_gpus": 1, "global_batch_size": 4, "max_steps": 8, "save": False}
CHATS, REPEATS, TARGET = 2000, 3, 3


def samples_a_second(data: Path, options: dict) -> float:
    steps = past_warm_up(trained_in(Path(), llm.pretrain_recipe("tiny", data=data, **SHARED, **options)).steps)
    return sum(step.get("samples", SHARED["global_batch_size"]) for step in steps) / sum(
        step["seconds"] for step in steps
    )


def main() -> int:
    lengths = random.Random(0)
    with tempfile.TemporaryDirectory() as home:
        chats = [chat(*("x" * (1 + int(lengths.lognormvariate(3.5, 0.8))) for _ in "qa")) for _ in range(CHATS)]
        data = write_lines(Path(home, "chats.jsonl"), chats)
        rounds = [{name: samples_a_second(data, options) for name, options in SIDES.items()} for _ in range(REPEATS)]
    print("| batches | samples a second (CPU) | ratio | range |\n" + "| --- " * 4 + "|")
    for name in SIDES:
        speed, ratios = (
            statistics.median(each[name] for each in rounds),
            [each[name] / each["--pad-to-length"] for each in rounds],
        )
        print(f"| `{name}` | {speed:.1f} | {statistics.median(ratios):.1f} | {min(ratios):.1f} to {max(ratios):.1f} |")
    return int(statistics.median(ratios) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
