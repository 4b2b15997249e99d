"""Full-size models on one GPU, against diffusers' or transformers' with each block compiled, and FSDP2 or peft."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from benchmarks.sides.cases import CASES, recipe_of, targets_of  # noqa: E402
from launchers.machine import local_gpus  # noqa: E402
from recipes.spec.devices import devices  # noqa: E402
from recipes.spec.options import as_typed  # noqa: E402

NOT_RUN = 3  # the exit status
START = "start"  # the case of the time from the command to its first step
VARIABLES = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))}


def side(name: str, case: str, twins: bool, steps: int) -> dict:
    """What one side measured. It is alone on the card, in a process of its own."""
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "-m", "benchmarks.sides.card"]
    with tempfile.TemporaryDirectory() as folder:
        arguments = [name, case, str(steps), *(["twins"] if twins else [])]
        done = subprocess.run(command + arguments, cwd=folder, env=VARIABLES, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{name} failed on {case}:\n{done.stderr[-4000:]}")
        return json.loads(Path(folder, "measured.json").read_text())


def compare_steps(case: str, twins: bool, steps: int) -> bool:
    ours, peer = (side(name, case, twins, steps) for name in ("ours", "peer"))
    recipe, (target, of_peak) = recipe_of(case, twins, steps), targets_of(case)
    estimate, device = recipe.estimate(), devices().get(recipe.hardware.gpu)
    share = f"{estimate.flops_per_step / ours['seconds'] / device.tflops / 1e12:.0%}" if device else "-"
    ratio, peaks = (
        ours["seconds"] / peer["seconds"],
        [ours["peak"], estimate.peak_bytes - estimate.bytes.reserve, peer["peak"]],
    )
    cells = [
        f"{case} ({ours['device']})",
        f"{ours['seconds']:.3f}",
        f"{peer['seconds']:.3f}",
        f"{ratio:.2f}",
        target,
        share,
    ]
    print("| " + " | ".join(map(str, cells + [f"{each / 1e9:.2f}" for each in peaks])) + " |", flush=True)
    return ratio <= target and ours["peak"] <= of_peak * peer["peak"]


def compare_starts(twins: bool) -> bool:
    """Each side starts twice, and the first start warms its compile cache. Neither loads published weights."""
    recipe = recipe_of("flux-lora", twins, steps=1)
    flags = [
        word
        for name, value in recipe.settings.items()
        if recipe.was_given(name)
        for word in as_typed(name, value).split()
    ]
    for _ in range(2):
        with tempfile.TemporaryDirectory() as folder:
            start, command = time.time(), [sys.executable, ROOT / "perf_scripts" / "flux.py", "--model", recipe.model]
            done = subprocess.run(command + flags, cwd=folder, env=VARIABLES, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"our command failed:\n{done.stderr[-4000:]}")
            ours = next(Path(folder).rglob("metrics.jsonl")).stat().st_mtime - start
        start = time.time()
        peer = side("peer", "flux-lora", twins, steps=1)["first_step_at"] - start
    print(f"| command to first step | {ours:.1f} | {peer:.1f} | {ours / peer:.2f} | 1 | | | | |", flush=True)
    return ours <= peer


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", nargs="+", choices=[*CASES, START], default=[*CASES, START])
    parser.add_argument("--steps", type=int, default=10, help="of each side; the first two are not timed")
    parser.add_argument(
        "--twins", action="store_true", help="try this script, with the twins on a CPU and no compiling"
    )
    parsed, held = parser.parse_args(), []
    if not (parsed.twins or local_gpus()):
        print("not run: there is no GPU")
        return NOT_RUN
    print("| case | seconds | the peer's | ratio | target | of peak FLOP/s | peak GB | estimated | the peer's |")
    print("| --- " * 9 + "|")
    for case in parsed.case:
        try:
            held.append(
                compare_starts(parsed.twins) if case == START else compare_steps(case, parsed.twins, parsed.steps)
            )
        except RuntimeError as error:  # time on a card is short, so the other cases still run
            print(error, file=sys.stderr, flush=True)
            held.append(False)
    return int(not all(held))


if __name__ == "__main__":
    sys.exit(main())
