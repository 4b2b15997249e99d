"""The peak memory of one step on fake tensors, found in a process of its own."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from launchers.task import code_variables, worker_python
from recipes.checks.installed import stack_faults
from recipes.estimate.peak import stage_bytes
from recipes.files.atomic import write_json
from recipes.spec.faults import Fault, RecipeError, refusal, some
from recipes.spec.options import as_typed
from recipes.spec.parts import TE
from recipes.spec.plan import Plan
from recipes.stored.plans import plan_as_json

MOST_SECONDS = 1800


@dataclass(frozen=True)
class Trace:
    stage: int  # of the pipeline, which holds the most
    tensor_bytes: int
    estimated_tensor_bytes: int  # the quick estimate of the same tensors
    peak_bytes: int  # with the estimate's figures for all that a trace does not see


def trace_faults(plan: Plan) -> list[Fault]:
    """Why this plan cannot be traced here."""
    if needing := plan.needing(TE):
        flags = some([as_typed(name, value) for name, value in needing.items()])
        message = f"--trace cannot follow {flags}: Transformer Engine's layers need a GPU"
        return [Fault("trace", message, "drop --trace; or trace the plan without those flags")]
    missing = stack_faults() if worker_python() == sys.executable else []
    return [replace(each, rule="trace", message=f"--trace builds the model, and {each.message}") for each in missing]


def trace(plan: Plan) -> Trace:
    """Raises RecipeError if the step fails."""
    if faults := trace_faults(plan):
        raise RecipeError(faults)
    found = (beside_estimate(plan, int(stage), count) for stage, count in _bytes_by_stage(plan).items())
    return max(found, key=lambda each: each.peak_bytes)


def beside_estimate(plan: Plan, stage: int, tensor_bytes: int) -> Trace:
    estimated = stage_bytes(plan, stage)
    unseen = estimated.reserve + estimated.encoders + estimated.sampling
    return Trace(stage, tensor_bytes, estimated.total - unseen, tensor_bytes + unseen)


def _bytes_by_stage(plan: Plan) -> dict[str, int]:
    with TemporaryDirectory() as folder:
        given, result = Path(folder, "plan.json"), Path(folder, "result.json")
        write_json(given, plan_as_json(plan))
        command = [worker_python(), "-m", "recipes.backend.tracing", str(given), str(result)]
        try:
            done = subprocess.run(
                command, env=os.environ | code_variables(), input=b"", capture_output=True, timeout=MOST_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise refusal("trace", f"the traced step took over {MOST_SECONDS} seconds", "drop --trace") from None
        ended = f"it ended with status {done.returncode}: {done.stderr.decode(errors='replace')[-300:]}"
        found: dict[str, Any] = json.loads(result.read_bytes()) if result.exists() else {"error": ended}
    if "error" in found:
        fix = "--rehearse shows whether it fails on real tensors too; code that needs their values cannot be traced"
        raise refusal("trace", f"the traced step failed; {' '.join(found['error'].split())[:600]}", fix)
    return found["bytes"]
