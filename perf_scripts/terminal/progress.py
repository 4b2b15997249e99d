"""The lines that the terminal shows as a run trains."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any, TextIO

from recipes.api.recipe import Recipe
from recipes.spec.accelerators import is_emulated
from recipes.spec.data import Captioned, Text


def progress(recipe: Recipe, stream: TextIO) -> Callable[[dict[str, Any]], None]:
    """A function that prints steps: the first, the last, the validated ones, and one every two seconds between."""
    import statistics  # only here, to keep a dry run quick
    from datetime import timedelta

    last, shown_at, recent = recipe.training.max_steps, 0.0, deque[float](maxlen=20)

    def say(step: int, *parts: str) -> None:
        print("", f"step {step:>{len(str(last))}}/{last}", *parts, sep="  ", file=stream, flush=True)

    def show(step: dict[str, Any]) -> None:
        nonlocal shown_at
        recent.append(step["seconds"])
        if step["step"] not in (1, last) and "val_loss" not in step and time.monotonic() - shown_at < 2:
            return
        shown_at = time.monotonic()
        if is_emulated():
            return say(step["step"], "(emulated)")
        if "initial_val_loss" in step:
            say(0, f"validation loss {step['initial_val_loss']:.4f}")
        parts = _figures(recipe, step)
        if len(recent) > 2 and (left := (recipe.saving.stop_after or last) - step["step"]):  # the first are slow
            parts.append(f"{timedelta(seconds=round(left * statistics.median(recent)))} left")
        say(step["step"], *parts)

    return show


def _figures(recipe: Recipe, step: dict[str, Any]) -> list[str]:
    forms = {"epoch": "epoch {:.2f}", "loss": "loss {:.4f}", "lr": "lr {:.2e}", "grad_norm": "grad norm {:.3g}"}
    parts = [form.format(step[name]) for name, form in forms.items() if step.get(name) is not None]
    parts += [f"{step['seconds']:.2f} s", _throughput(recipe, step) + (" (CPU)" if recipe.hardware.is_cpu else "")]
    return parts + ([f"validation loss {step['val_loss']:.4f}"] if "val_loss" in step else [])


def _throughput(recipe: Recipe, step: dict[str, Any]) -> str:
    data, samples, seconds = recipe.data, recipe.batch.global_batch_size, max(step["seconds"], 1e-9)
    if isinstance(data, Text):
        return f"{step.get('tokens', samples * data.seq_length) / seconds:,.0f} tokens/s"
    unit = "samples" if not isinstance(data, Captioned) else "clips" if data.frame_count > 1 else "images"
    return f"{samples / seconds:,.2f} {unit}/s"
