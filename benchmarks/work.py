"""The work of a step on an emulated H100: ours, beside a peer's. Times are modelled from the counts.

`python benchmarks/work.py [CASE ...] [--kernels]`. The cases and the peers are those of gpu.py.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from operator import le
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from benchmarks.sides.cases import CASES, targets_of  # noqa: E402
from launchers.emulator.build import library  # noqa: E402
from launchers.emulator.machine import Machine  # noqa: E402
from launchers.emulator.timeline import ATTENTION, PRODUCTS, Work, replay  # noqa: E402
from recipes.spec.devices import BUILT_IN, GB  # noqa: E402

GPU = "h100"
ONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "GROUP_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
ONE_RANK |= {"TORCHELASTIC_RUN_ID": "0"}
HEADER = "| case | TFLOP | GB moved | launches | modelled s | of products and attention | host s | peak GB |\n"
HEADER += "| --- " * 8 + "|"


def side(name: str, case: str) -> tuple[Work, int]:
    """The work of one side's third step, and the peak of its tensors."""
    with tempfile.TemporaryDirectory() as folder:
        variables = Machine(GPU, alone=True).variables(library(), Path(folder)) | ONE_RANK
        command = [sys.executable, "-m", "benchmarks.sides.card", name, case, "3"]
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{name} failed on {case}:\n{done.stderr[-4000:]}")
        peak = json.loads(Path(folder, "measured.json").read_text())["peak"]
        return replay(Path(folder, "step.log"), BUILT_IN[GPU]), peak


def row(name: str, work: Work, peak: float) -> str:
    arithmetic = work.seconds[PRODUCTS] + work.seconds[ATTENTION]
    cells = [f"{work.flops / 1e12:.1f}", f"{work.bytes_moved / GB:.0f}", f"{work.launches:,.0f}"]
    cells += [f"{each:.3f}" for each in (work.modelled_seconds, arithmetic, work.host_seconds)]
    return f"| {name} | {' | '.join(cells)} | {peak / GB:.1f} |"


def ratios_row(ours: tuple[Work, int], peer: tuple[Work, int], targets: tuple[float, float]) -> bool:
    """Print the ratios of the step and the peak. Returns whether both targets are met, and the host keeps ahead."""
    ratios = ours[0].modelled_seconds / peer[0].modelled_seconds, ours[1] / peer[1]
    step, peak = (f"{ratio:.2f} (at most {most})" for ratio, most in zip(ratios, targets, strict=True))
    print(f"| ratio | | | | {step} | | | {peak} |", flush=True)
    return all(map(le, (*ratios, ours[0].host_seconds), (*targets, ours[0].modelled_seconds)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--kernels", action="store_true", help="also list the kernels that take longest")
    parsed, held = parser.parse_args(), []
    if unknown := set(parsed.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)}")
    print(HEADER)
    for case in parsed.cases:
        sides = {name: side(name, case) for name in ("ours", "peer")}
        for name, (work, peak) in sides.items():
            print(row(f"{case}, {name}", work, peak))
            for kernel in sorted(work.by_kernel, key=work.by_kernel.get)[:-16:-1] if parsed.kernels else ():
                print(f"    {1000 * work.by_kernel[kernel]:7.1f} ms  {kernel[:110]}")
        held.append(ratios_row(*sides.values(), targets_of(case)))
    return int(not all(held))


if __name__ == "__main__":
    sys.exit(main())
