"""make an image, a clip or an answer from a run's last or best checkpoint"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from launchers.machine import local_gpus
from perf_scripts.commands.export import exportable, write
from perf_scripts.planning.parser import Parser
from perf_scripts.results.exports import export_folder
from recipes.backend import stack
from recipes.datasets.images import is_readable
from recipes.files.text import DataError
from recipes.spec.data import Captioned
from recipes.spec.faults import Fault, RecipeError, refusal
from recipes.spec.plan import Plan
from recipes.stored.exports import Form
from recipes.stored.samples import sample_suffix


def run(arguments: list[str], report: dict[str, Any]) -> None:
    parser = Parser.for_run("sample", __doc__)
    parser.add_argument("--prompt", required=True, metavar="TEXT", help="a caption, a question or the start of a text")
    parser.add_argument("--image", metavar="FILE", help="what the question is about, or the image to edit")
    parser.add_argument("--steps", type=int, metavar="N", help="denoising steps; or the most tokens of an answer (64)")
    parser.add_argument("--seed", type=int, metavar="N", help="of an image's or a clip's noise (default: 0)")
    parser.add_argument("--output", metavar="FILE", help="the .png or .mp4 to write (default: beside the export)")
    parsed = parser.parse_args(arguments)
    checkpoint = exportable(parsed.run)
    plan, export = checkpoint.plan, export_folder(checkpoint, Form())
    suffix = sample_suffix(plan) if isinstance(plan.data, Captioned) else None  # text is printed
    if faults := _faults(plan, parsed, suffix):
        raise RecipeError(faults)
    request = {"prompt": parsed.prompt, "seed": parsed.seed or 0, "steps": parsed.steps, "image": parsed.image}
    try:
        with _libraries_writing_to(export.parent / "sample.log"):
            stack.load(cpu=not local_gpus())
            from recipes.backend.hf.base import Request
            from recipes.backend.hf.sample import sample, save_frames

            left_out = [] if export.exists() else write(checkpoint, export, Form())
            made = sample(checkpoint, export, Request(**request))
        print(*left_out, sep="", end="")
        report |= {"state": "sampled", "step": checkpoint.step, "export": str(export)}
        if suffix is None:
            report["text"] = made
        else:
            names = (f"{export}-sample-{number}{suffix}" for number in count(1))
            path = Path(parsed.output or next(name for name in names if not os.path.exists(name))).absolute()
            save_frames(made, path, plan)
            report["output"] = made = str(path)
    except (DataError, OSError) as error:
        raise refusal("sample", str(error), "mend that, and sample again; the export is kept") from None
    print(made)


@contextmanager
def _libraries_writing_to(log: Path) -> Iterator[None]:
    """Send all that this process prints to a file. The libraries warn of much that is no concern of a sample's."""
    log.parent.mkdir(parents=True, exist_ok=True)
    kept = {number: os.dup(number) for number in (1, 2)}
    with open(log, "w") as file:
        try:
            for number in kept:
                os.dup2(file.fileno(), number)
            yield
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            for number, copy in kept.items():
                os.dup2(copy, number)
                os.close(copy)


def _faults(plan: Plan, parsed: Any, suffix: str | None) -> list[Fault]:
    found, output, most = [], parsed.output, 1000 if suffix else 2**20
    if not parsed.prompt.strip():
        found.append(("--prompt is empty", "give it some text"))
    if parsed.steps is not None and not 1 <= parsed.steps <= most:
        found.append((f"--steps takes 1 to {most:,}, not {parsed.steps}", "--steps 20"))
    if parsed.seed is not None and not 0 <= parsed.seed < 2**63:
        found.append(("--seed takes a whole number from 0 to 2^63 - 1", "--seed 0"))
    if plan.settings.get("references") and not parsed.image:
        found.append((f"this run of {plan.model} was trained to start from an image", "give --image FILE"))
    elif parsed.image and "vision" not in plan.architecture.towers and not plan.settings.get("references"):
        found.append((f"{plan.model} has no vision tower to look at --image", "drop --image"))
    elif parsed.image and not is_readable(Path(parsed.image)):
        found.append((f"--image {parsed.image} cannot be read as an image", "name a PNG or a JPEG"))
    if not suffix and (output or parsed.seed is not None):
        found.append(("an answer is the likeliest one, and goes to stdout", "drop --output and --seed"))
    elif output and (Path(output).suffix.lower() != suffix or not os.path.isdir(os.path.dirname(output) or ".")):
        found.append((f"--output {output} is not a {suffix} in a folder that exists", f"--output sample{suffix}"))
    return [Fault("sample", message, fix) for message, fix in found]
