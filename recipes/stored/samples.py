"""What a run has sampled as it trained: `samples/step-N-prompt-K` with the suffix .png, .mp4 or .txt."""

import re
from pathlib import Path

from recipes.spec.data import Captioned
from recipes.spec.plan import Plan

FOLDER = "samples"
NAME = re.compile(r"step-(\d+)-prompt-(\d+)\.(png|mp4|txt)", re.ASCII)


def sample_suffix(plan: Plan) -> str:
    if not isinstance(plan.data, Captioned):
        return ".txt"
    return ".mp4" if plan.data.frame_count > 1 else ".png"


def sample_file(run: Path, step: int, prompt: int, suffix: str) -> Path:
    """Prompts count from 1."""
    return run / FOLDER / f"step-{step:06}-prompt-{prompt}{suffix}"


def samples_in(run: Path) -> dict[int, dict[int, Path]]:
    """The files by step, in order, and then by prompt."""
    found: dict[int, dict[int, Path]] = {}
    for path in run.glob(f"{FOLDER}/*"):
        if name := NAME.fullmatch(path.name):
            found.setdefault(int(name[1]), {})[int(name[2])] = path
    return dict(sorted(found.items()))
