"""How much sooner a command answers than NeMo's collection imports, which NeMo's scripts do first."""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MEGARECIPES = [sys.executable, "-c", "from perf_scripts.cli.main import console; console()"]
DIFFUSION, LLM = "nemo.collections.diffusion.models.flux.model", "nemo.collections.llm"
# Each command, with the module whose import is its baseline, and the least ratio.
CASES = [
    ("flux --help", DIFFUSION, 50),
    ("flux --fsdp-double-buffer --dry-run", DIFFUSION, 50),
    ("flux --fsdp-double-buffer --launcher slurm --dry-run", DIFFUSION, 100),
    # Refusals, with the search for a command that passes: a usual one, and the hardest kind.
    ("llama4 --model llama4-scout --cp 3 --launcher slurm --dry-run", LLM, 30),
    ("llm --model llama3-70b --num-gpus 2 --tp 3 --no-fsdp --warmup-steps 500 --dry-run", LLM, 30),
    ("search --model llama3-70b --num-gpus 1024", LLM, 20),
    ("search --model llama4-maverick --num-gpus 1024", LLM, 20),
]


def seconds(command: list[str]) -> float:
    # Megatron's import crashes without this where there is nvcc but no GPU.
    variables = {"TORCH_CUDA_ARCH_LIST": "9.0", **os.environ}
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, env=variables, cwd=ROOT)
    elapsed = time.perf_counter() - start
    if done.returncode and "this passes the checks" not in done.stderr:
        sys.exit(done.stderr)
    return elapsed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    for package in ("recipes", "launchers", "perf_scripts"):
        compileall.compile_dir(ROOT / package, quiet=1)  # as pip has compiled NeMo, and any installed copy of these
    commands = {module: [sys.executable, "-c", f"import {module}"] for module in (DIFFUSION, LLM)}
    commands |= {line: MEGARECIPES + line.split() for line, *_ in CASES}
    # The first round warms the caches.
    _, *rounds = [{name: seconds(command) for name, command in commands.items()} for _ in range(repeats + 1)]
    print("| command | seconds (CPU) | baseline's | ratio | range | target |\n" + "| --- " * 6 + "|")
    missed = False
    for line, module, target in CASES:
        ratios = [times[module] / times[line] for times in rounds]
        ours, theirs = (statistics.median(times[name] for times in rounds) for name in (line, module))
        ratio, spread = statistics.median(ratios), f"{min(ratios):.0f} to {max(ratios):.0f}"
        print(f"| `{line}` | {ours:.2f} | {theirs:.1f} | {ratio:.0f} | {spread} | {target} |")
        missed |= ratio < target
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
