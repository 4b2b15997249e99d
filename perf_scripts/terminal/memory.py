"""What the terminal says of memory beside the quick estimate: its reserve, earlier runs, and the trace."""

from typing import Any

from launchers.peaks import earlier_peaks
from perf_scripts.planning.verdict import Verdict, with_variables
from recipes.estimate.peak import USABLE
from recipes.spec.devices import GB, size
from recipes.spec.faults import Fault, plural, table


def show_context(verdict: Verdict, report: dict[str, Any]) -> None:
    """Say what the reserve is made of, and how far off the estimates of earlier runs here were."""
    recipe, lines = verdict.recipe, []
    if parts := [f"{name.replace('_', ' ')} {size(n)}" for name, n in vars(recipe.estimate().reserve).items() if n]:
        lines.append(f"the reserve is {', '.join(parts)}")
    report["earlier_peaks"] = runs = earlier_peaks(recipe, verdict.cluster)
    if misses := [run["estimated_bytes"] / run["measured_bytes"] - 1 for run in runs]:
        span = " to ".join(dict.fromkeys(map(_miss, (min(misses), max(misses)))))
        last = f"{runs[0]['model']}, measured {size(runs[0]['measured_bytes'])}"
        lines.append(
            f"in {plural(len(runs), 'earlier run')} on {recipe.hardware.gpu} here, the estimate was {span}; "
            f"the last, of {last} against {size(runs[0]['estimated_bytes'])}"
        )
    if lines:
        print("\n".join(lines), end="\n\n")


def show_trace(verdict: Verdict, report: dict[str, Any]) -> None:
    from launchers.local import local_variables
    from launchers.trace import trace, traceable
    from perf_scripts.terminal.work import work_as_json, work_as_text

    cluster, launch = verdict.cluster, verdict.launch
    with with_variables(launch.variables if cluster else local_variables(launch)):
        recipe, differences = traceable(verdict.rehearsed or verdict.recipe, is_remote=bool(cluster and cluster.host))
        print(
            f"tracing two steps of {recipe.model} on an emulated {recipe.hardware.gpu}; that takes minutes", flush=True
        )
        found = trace(recipe)
    report["trace"] = vars(found) | work_as_json(found.work) | {"differences": differences}
    del report["trace"]["work"]
    rows = [
        ("tensors", found.tensor_bytes, found.estimated_tensor_bytes),
        ("peak", found.peak_bytes, found.estimated_peak_bytes),
    ]
    for name, traced, quick in rows:
        print(f"  {name:<15}{size(traced)}, emulated; the estimate, {size(quick)}, is {_miss(quick / traced - 1)}")
    outside = size(found.peak_bytes - found.reserved_bytes)
    for sentence in [f"the peak has an estimated {outside} for CUDA's context and NCCL's buffers", *differences]:
        print(f"  {sentence}")
    print(f"\n{work_as_text(found.work, recipe.hardware.gpu)}", end="\n\n")
    if (memory_gb := recipe.hardware.gpu_memory_gb) and found.peak_bytes > USABLE * memory_gb * GB:
        message = f"the traced peak is {size(found.peak_bytes)}, and {recipe.hardware.gpu} has {memory_gb:g} GB"
        warning = Fault("trace", message, "try --recompute full, --fsdp or a smaller micro batch, and trace again")
        report["warnings"].append(warning.as_json())
        print(f"1 warning\n{table([warning])}", end="\n\n")


def _miss(share: float) -> str:
    return f"{abs(share):.1%} too {'low' if share < 0 else 'high'}"
