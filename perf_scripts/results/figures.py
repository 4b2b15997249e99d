"""The figures of one run. None stands for one that was not measured, or does not apply."""

import statistics
from dataclasses import dataclass
from functools import lru_cache

from perf_scripts.results.runs import Run
from recipes.api.recipe import Recipe
from recipes.estimate import estimate
from recipes.spec.devices import devices

_estimate = lru_cache(maxsize=64)(estimate)


@dataclass
class Figures:
    name: str
    state: str
    family: str | None = None
    model: str | None = None
    device: str | None = None
    ranks: int | None = None
    steps: int = 0
    timed_steps: int = 0
    step_seconds: float | None = None  # rank 0's median
    step_spread_seconds: float | None = None  # between the quartiles
    slowest_rank: int | None = None
    slowest_rank_seconds: float | None = None
    samples_per_second: float | None = None
    tokens_per_second: float | None = None
    tflops_per_device: float | None = None
    utilization: float | None = None
    data_wait: float | None = None  # the share of step time, on the rank that waited most
    peak_bytes: int | None = None
    predicted_peak_bytes: int | None = None
    peak_bytes_by_rank: list[int] | None = None
    watts_per_device: float | None = None
    loss: float | None = None
    grad_norm: float | None = None
    error: str | None = None
    run_dir: str = ""
    val_loss: float | None = None  # the last


def figures_of(run: Run) -> Figures:
    found = Figures(
        run.name, run.state, device=run.device, steps=len(run.steps), error=run.error, run_dir=str(run.path)
    )
    if run.recipe:
        found.family, found.model, found.ranks = run.recipe.family, run.recipe.model, run.recipe.hardware.num_gpus
        found.predicted_peak_bytes = _estimate(run.recipe).peak_bytes
        _add_speed(found, run, run.recipe)
    if run.steps:
        found.loss, found.grad_norm = run.steps[-1]["loss"], run.steps[-1].get("grad_norm")
        found.peak_bytes = run.effective.get("peak_bytes") or run.steps[-1].get("peak_bytes")
    found.val_loss = next((step["val_loss"] for step in reversed(run.steps) if "val_loss" in step), None)
    if ranks := run.effective.get("by_rank"):
        found.peak_bytes_by_rank = [rank["peak_bytes"] for rank in ranks]
        if all(rank["step_seconds"] for rank in ranks):
            found.slowest_rank_seconds, found.slowest_rank = max((r["step_seconds"], n) for n, r in enumerate(ranks))
            found.data_wait = max(rank["data_wait"] for rank in ranks)
        if all(rank["watts"] for rank in ranks):
            found.watts_per_device = statistics.fmean(rank["watts"] for rank in ranks)
    return found


def _add_speed(found: Figures, run: Run, recipe: Recipe) -> None:
    if not (timed := run.timed):
        return
    seconds = [step["seconds"] for step in timed]
    found.timed_steps, found.step_seconds = len(timed), statistics.median(seconds)
    if len(seconds) > 1:
        first, _, third = statistics.quantiles(seconds, method="inclusive")
        found.step_spread_seconds = third - first
    if all("data_seconds" in step for step in timed):
        found.data_wait = sum(step["data_seconds"] for step in timed) / sum(seconds)
    if all("tokens" in step for step in timed):
        # Samples of any length, counted without their padding. The estimate's FLOPs are those of whole sequences.
        found.samples_per_second, found.tokens_per_second = (
            sum(step[name] for step in timed) / sum(seconds) for name in ("samples", "tokens")
        )
        return
    found.samples_per_second = recipe.batch.global_batch_size / found.step_seconds
    if tokens := getattr(recipe.data, "seq_length", None):
        found.tokens_per_second = tokens * found.samples_per_second
    found.tflops_per_device = _estimate(recipe).flops_per_step / found.step_seconds / recipe.hardware.num_gpus / 1e12
    device = devices().get(recipe.hardware.gpu)
    if peak := device and {"bf16": device.tflops, "fp8": device.fp8_tflops}.get(recipe.training.precision):
        found.utilization = found.tflops_per_device / peak
