"""`python -m recipes.backend.tracing PLAN_JSON RESULT_JSON` traces the first and the last stage of a plan."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from recipes.backend.loading import import_training
from recipes.files.atomic import write_json
from recipes.spec.parts import CPU
from recipes.spec.plan import Plan
from recipes.stored.plans import read_plan


def bytes_by_stage(plan: Plan) -> dict[int, int]:
    import_training(replace(plan, hardware=replace(plan.hardware, gpu=CPU)))
    from recipes.backend.tracing.step import traced_bytes

    found = {}
    for stage in {0, plan.parallelism.pp - 1}:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            found[stage] = process.submit(traced_bytes, plan, stage).result()
    return found


if __name__ == "__main__":
    plan_file, result_file = map(Path, sys.argv[1:])
    try:
        write_json(result_file, {"bytes": bytes_by_stage(read_plan(plan_file))})
    except Exception as error:
        write_json(result_file, {"error": f"{type(error).__name__}: {error}"})
        raise
