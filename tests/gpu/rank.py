"""One rank of a case: `python -m tests.gpu.rank FOLDER CASE_JSON`. Rank 0 leaves result.json in the folder."""

import json
import os
import sys
from pathlib import Path

from launchers.environment import worker_variables
from recipes.api.factories import make_recipe
from recipes.backend.loading import import_training
from recipes.spec.family import find_family


def forbid_waiting():
    """From the second step on, torch raises wherever a step would wait for the device."""
    import torch
    from lightning.pytorch.callbacks import LambdaCallback

    from recipes.backend import build

    def start(trainer, *args):
        torch.cuda.set_sync_debug_mode("error" if trainer.global_step else "default")

    watch = LambdaCallback(on_train_batch_start=start, on_train_batch_end=lambda *_: torch.cuda.set_sync_debug_mode(0))
    usual = build.make_callbacks
    build.make_callbacks = lambda *args: [watch, *usual(*args)]


def main(folder, family, model, options, never_waits):
    recipe = make_recipe(find_family(family), model, options)
    recipe.check()
    os.environ.update(worker_variables(recipe))
    import_training(recipe)
    import torch

    from recipes.backend.train import train

    if never_waits and not recipe.hardware.is_cpu:
        forbid_waiting()
    steps = []
    effective = train(recipe, folder, steps.append)
    if os.environ["RANK"] == "0":
        estimate = recipe.estimate()
        peaks = {
            "estimated": estimate.peak_bytes - estimate.bytes.reserve,
            "measured": torch.cuda.max_memory_allocated(),
        }
        (folder / "result.json").write_text(json.dumps({"steps": steps, "effective": effective, "peaks": peaks}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), **json.loads(sys.argv[2]))
    os._exit(0)
