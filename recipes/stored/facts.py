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
from recipes.stored.weights import WeightsError

TRACER = "recipes.backend.hf.facts"
ROOT = Path(__file__).parents[2]
MOST_SECONDS = 900


@cache
def facts_of(config: str) -> dict[str, Any]:
    """The fields of the `model` that a config.json describes, and those of its tiny `twin` if it has one."""
    from importlib.metadata import PackageNotFoundError, version

    try:
        releases = version("torch"), version("transformers")
    except PackageNotFoundError:
        message = "a model without a preset is examined with torch and transformers, which this Python lacks"
        raise WeightsError(f"{message}: pip install '.[train]' in the checkout") from None
    code = [path.read_bytes() for path in sorted((ROOT / "recipes/backend/hf").glob("*.py"))]
    file = (
        cache_home()
        / "facts"
        / f"{hashlib.blake2b(repr((config, releases, code)).encode(), digest_size=16).hexdigest()}.json"
    )
    with contextlib.suppress(OSError, ValueError):
        return json.loads(file.read_bytes())
    facts = _traced(config)
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        write_json(file, facts)
    return facts


def _traced(config: str) -> dict[str, Any]:
    print("examining the model's architecture, which is done once", file=sys.stderr, flush=True)
    try:
        command = [sys.executable, "-m", TRACER]
        done = subprocess.run(command, input=config, capture_output=True, text=True, cwd=ROOT, timeout=MOST_SECONDS)
        facts = json.loads(done.stdout.splitlines()[-1])
    except subprocess.TimeoutExpired:
        raise WeightsError(f"tracing it took over {MOST_SECONDS} seconds") from None
    except (IndexError, ValueError):
        raise WeightsError(f"tracing it ended with status {done.returncode}: {done.stderr.strip()[-300:]}") from None
    if "error" in facts:
        raise WeightsError(facts["error"])
    return facts
