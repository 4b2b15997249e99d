"""What a trace finds out about a model of transformers. It needs torch once, and is kept in the user's cache."""

import contextlib
import hashlib
import json
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import Any

from recipes.files.atomic import write_json
from recipes.files.paths import cache_home
from recipes.stored.hub import PROCESSORS
from recipes.stored.weights import WeightsError

TRACER = "recipes.models.hf_vision"
ROOT = Path(__file__).parents[2]
MOST_SECONDS = 900


def facts_of(config: str, processor: Path | None = None) -> dict[str, Any]:
    """The fields of the `model` that a config.json describes, and those of its tiny `twin` if it has one.

    With the folder of a `processor`, they include those of its images.
    """
    from importlib.metadata import PackageNotFoundError, version

    try:
        releases = version("torch"), version("transformers")
    except PackageNotFoundError:
        message = "a model without a preset is examined with torch and transformers, which this Python lacks"
        raise WeightsError(f"{message}: pip install '.[train]' in the checkout") from None
    code = [path.read_bytes() for path in sorted(ROOT.glob("recipes/models/hf_*/*.py"))]
    if processor:
        code += [each.read_bytes() for name in PROCESSORS if (each := processor / name).is_file()]
    file = (
        cache_home()
        / "facts"
        / f"{hashlib.blake2b(repr((config, releases, code)).encode(), digest_size=16).hexdigest()}.json"
    )
    with contextlib.suppress(OSError, ValueError):
        return json.loads(file.read_bytes())
    if "error" in (facts := _traced(config, processor)):
        raise WeightsError(facts["error"])
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        write_json(file, facts)
    return facts


@cache
def _traced(config: str, processor: Path | None) -> dict[str, Any]:
    print("examining the model's architecture, which is done once", file=sys.stderr, flush=True)
    try:
        command = [sys.executable, "-m", TRACER, *([str(processor)] if processor else [])]
        done = subprocess.run(command, input=config, capture_output=True, text=True, cwd=ROOT, timeout=MOST_SECONDS)
        return json.loads(done.stdout.splitlines()[-1])
    except subprocess.TimeoutExpired:
        return {"error": f"tracing it took over {MOST_SECONDS} seconds"}
    except (IndexError, ValueError):
        return {"error": f"tracing it ended with status {done.returncode}: {done.stderr.strip()[-300:]}"}
