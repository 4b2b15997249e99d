"""One rank of the job that `megarecipes doctor` submits. It needs no package, and tries those that it finds.

Its report is written again after each step, so that a step that hangs or crashes leaves the others' results.
"""

import ctypes.util
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import asdict
from typing import Any

from launchers import network
from launchers.rank import log_to, run_as_rank
from launchers.run_folder import RunFolder
from recipes.checks.installed import Stack, stack_faults
from recipes.checks.toolchain import COMPILERS, compiler_of, lacking_here
from recipes.files.atomic import write_json
from recipes.spec.faults import Fault
from recipes.spec.options import TE

REPORTS = "logs/rank-{}.site.json"
RAN = "compiled and ran"
IMPORTS = {
    "NeMo": "from launchers import RunFolder; from pathlib import Path; from recipes.backend.loading import "
    "import_training; import_training(RunFolder(Path()).recipe())",
    TE: "import transformer_engine.pytorch",
}


def main(folder: RunFolder, rank: int) -> int:
    log_to(folder.log(rank))
    recipe, stack, errors = folder.recipe(), Stack.here(), dict[str, str]()
    hardware = recipe.hardware
    report: dict[str, Any] = {
        "node": os.getenv("SLURMD_NODENAME") or platform.node(),
        "stack": asdict(stack),
        "machine": platform.machine(),
        "programs": [*filter(compiler_of, COMPILERS), *filter(shutil.which, ["nsys"])],
        "lacking": lacking_here(),
        "infiniband": bool(ctypes.util.find_library("ibverbs")),
        "paths": {path: _access(path) for path in [os.curdir, *(folder.work() or {})["paths"]]},
        "import_errors": errors,
    }

    def save(**more: Any) -> None:
        report.update(more)
        write_json(folder.path / REPORTS.format(rank), report)

    save()
    network.log_the_choice()
    try:
        from recipes.backend import probe
    except Exception as error:
        errors["torch"] = f"{type(error).__name__}: {error}"[:300]
        save()
        folder.finish("succeeded")
        return 0
    save(**probe.devices(hardware.is_cpu))
    try:
        save(**probe.all_reduce(hardware.is_cpu), network=network.chosen_network(folder.log(rank)))
    except Exception as error:
        save(all_reduce_error=f"{type(error).__name__}: {error}"[:300])
    if os.environ["LOCAL_RANK"] == "0" and (report["devices"] or (hardware.is_cpu and recipe.kernels.compile)):
        save(kernel=kernel_trial("cpu" if hardware.is_cpu else "cuda"))
    if rank == 0 and not stack_faults(None, stack):
        errors |= _import_error("NeMo")
    if rank == 0 and stack.packages[TE] and not hardware.is_cpu:
        errors |= _import_error(TE)
    save(finished=True)
    if rank == 0:
        folder.finish("succeeded")
    return 0


def kernel_trial(device: str) -> str:
    """Compile and run one kernel, with empty caches. Returns RAN, or else the error."""
    with tempfile.TemporaryDirectory() as cache:
        afresh = {"TORCHINDUCTOR_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        return _error_of(f"from recipes.backend.probe import run_one_kernel; run_one_kernel({device!r})", afresh) or RAN


def kernel_faults(outcome: str | None) -> list[Fault]:
    fix = "use an image whose Triton suits its torch and the driver; or --no-compile"
    return (
        [] if outcome in (None, RAN) else [Fault("compiler", f"torch cannot compile and run a kernel: {outcome}", fix)]
    )


def _import_error(name: str) -> dict[str, str]:
    return {name: error} if (error := _error_of(IMPORTS[name], {})) else {}


def _error_of(code: str, variables: dict[str, str]) -> str | None:
    command = [sys.executable, "-c", code]
    trial = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, errors="replace")
    if not trial.returncode:
        return None
    lines = trial.stderr.strip().splitlines()
    named = [line for line in lines if re.search(r"fatal error|^[\w.]*(Error|Exception)\b", line)]
    causes = [line for line in named if "fatal error" in line] or named or lines  # a compiler's word comes first
    return causes[-1][:300] if causes else f"it exited with {trial.returncode}"


def _access(path: str) -> str:
    """Whether a path is "missing", "readable" or "writable". Only a trial sees through network file systems."""
    if not any(os.access(each, os.R_OK) for each in (path, f"{path}.bin")):
        return "missing"
    try:
        with tempfile.TemporaryFile(dir=path if os.path.isdir(path) else os.path.dirname(path)):
            return "writable"
    except OSError:
        return "readable"


if __name__ == "__main__":
    run_as_rank(main)
