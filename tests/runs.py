"""Run folders with chosen timings, written as a worker writes them."""

from launchers import RunFolder
from tests.helpers import recipe_of


def stored_run(
    log_dir, seconds, recipe=None, label=None, loss=2.0, peak=10**9, state="succeeded", environment=None, **more
):
    folder = RunFolder.for_checked(recipe or recipe_of("llm"), log_dir)
    for step, taken in enumerate(seconds, 1):
        metrics = {"step": step, "loss": loss + 1 / step, "grad_norm": 0.5, "lr": 1e-3, "seconds": taken}
        folder.add_step(metrics | {"data_seconds": taken / 50} | more)
    folder.save_environment(environment or {})
    if label:
        folder.save_label(label)
    if state == "succeeded":
        folder.finish(state, effective={"device": folder.recipe().hardware.gpu, "peak_bytes": peak})
    elif state == "failed":
        folder.save_error(1, "RuntimeError: 100% of <memory> & more")
    return folder
