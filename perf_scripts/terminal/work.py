"""What the terminal says of the work of a traced step."""

from typing import Any

from launchers.emulator.timeline import Work
from recipes.spec.devices import size

LEAST_SHARE = 0.001  # of a step, to get a row


def work_as_json(work: Work | None) -> dict[str, Any]:
    counts = {name: work and round(getattr(work, name)) for name in ("flops", "bytes_moved", "launches")}
    return counts | {
        "collective_bytes": work and {name: round(count) for name, count in work.sent.items()},
        "modelled_seconds": work and work.modelled_seconds,
        "modelled_parts": work and dict(work.seconds),
    }


def work_as_text(work: Work | None, gpu: str) -> str:
    if work is None:
        return "the work of a step was not counted: that needs --kernels torch, and two steps left to run"
    counts = f"{work.flops / 1e12:,.1f} TFLOP, {size(work.bytes_moved)} read and written, {work.launches:,.0f} launches"
    lines = [f"one rank's step has {counts}", f"  {'in all':<30}{work.modelled_seconds:8.3f} s, modelled for {gpu}"]
    for name in sorted(work.seconds | work.sent, key=lambda name: -work.seconds.get(name, 0)):
        seconds, sent = work.seconds.get(name, 0), work.sent.get(name, 0)
        if seconds >= LEAST_SHARE * work.modelled_seconds or sent >= 1e6:
            label, more = (f"waiting for {name}", f"; it sends {size(sent)}") if sent else (name, "")
            lines.append(f"  {label:<30}{seconds:8.3f} s, {seconds / work.modelled_seconds:.0%}{more}")
    return "\n".join(lines)
