"""How much sooner a local sweep of eight cells ends than eight separate commands, with the same losses."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SHARED = ["llm", "--model", "tiny", "--gpu", "cpu"]
AXES = {"fsdp": ["off", "on"], "micro-batch-size": ["1", "2"], "recompute": ["none", "full"]}
TARGET = 2


def megarecipes(*arguments: str) -> dict:
    with tempfile.TemporaryDirectory() as log_dir:
        command = [sys.executable, "-m", "perf_scripts", *arguments, "--log-dir", log_dir, "--json"]
        return json.loads(subprocess.run(command, check=True, capture_output=True, cwd=ROOT).stdout)


def swept() -> list[list[float]]:
    axes = [f"--vary={name}={','.join(values)}" for name, values in AXES.items()]
    return [cell["runs"][0]["losses"] for cell in megarecipes("sweep", *SHARED, *axes, "--repeats", "1")["cells"]]


def separately() -> list[list[float]]:
    cells = (zip(AXES, values, strict=True) for values in product(*AXES.values()))
    return [megarecipes(*SHARED, *(f"--{name}={value}" for name, value in cell))["losses"] for cell in cells]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=2, help="each takes about three minutes on two cores")
    seconds: dict[object, list[float]] = {swept: [], separately: []}
    losses = []
    for repeat in range(parser.parse_args().repeats):
        for way in (separately, swept) if repeat % 2 else (swept, separately):
            start = time.perf_counter()
            losses.append(way())
            seconds[way].append(time.perf_counter() - start)
    ratios = [theirs / ours for ours, theirs in zip(*seconds.values(), strict=True)]
    ours, theirs = map(statistics.median, seconds.values())
    same, ratio = all(each == losses[0] for each in losses), statistics.median(ratios)
    print("| sweep, seconds (CPU) | eight commands | ratio | range | target | losses |\n" + "| --- " * 6 + "|")
    spread = f"{min(ratios):.1f} to {max(ratios):.1f}"
    print(f"| {ours:.0f} | {theirs:.0f} | {ratio:.1f} | {spread} | {TARGET} | {'equal' if same else 'DIFFER'} |")
    return int(ratio < TARGET or not same)


if __name__ == "__main__":
    sys.exit(main())
