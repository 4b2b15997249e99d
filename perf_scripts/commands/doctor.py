"""check this machine; with Slurm's flags, submit a short job that checks the nodes"""

import shutil
from typing import Any

from launchers.environment import describe
from launchers.examine import kernel_faults, kernel_trial
from launchers.machine import local_gpus
from launchers.slurm.login import Login, complaint
from perf_scripts.planning.parser import Parser
from perf_scripts.terminal.site import examine_site
from recipes import flux
from recipes.checks.installed import stack_faults
from recipes.checks.toolchain import toolchain_faults
from recipes.spec.accelerators import KINDS
from recipes.spec.faults import RecipeError

OPTIONAL_ADVICE = {
    "transformer_engine": "only --kernels te and a few other flags need it",
    "apex": "it is not needed",
}


def run(arguments: list[str], report: dict[str, Any]) -> None:
    flags = [word for word in arguments if word != "--json"]
    if flags and flags[0] not in ("-h", "--help"):
        return examine_site(flags, report)
    parser = Parser("doctor", __doc__)
    parser.usage = "%(prog)s [[FAMILY] --launcher slurm [the flags of a launch]]"
    parser.epilog = "With a family and its flags, the job also checks the paths and needs of that plan."
    parser.parse_args(arguments)
    packages, gpus = describe()["packages"], [gpu.name for gpu in local_gpus()]
    slurm = Login().run("sinfo", "--all", "--noheader", "--format=%R") if shutil.which("sinfo") else None
    partitions = sorted(set(slurm.stdout.split())) if slurm else []
    report |= {"packages": packages, "gpus": gpus, "partitions": partitions}
    rows = [(name, version or "not installed") for name, version in packages.items() if name not in OPTIONAL_ADVICE]
    rows += [(name, packages[name] or f"not installed; {advice}") for name, advice in OPTIONAL_ADVICE.items()]
    rows.append(
        ("GPUs", f"{len(gpus)} x {gpus[0]}" if gpus else "none; the tiny twins and --rehearse run on CPU ranks")
    )
    if gpus:
        kind = KINDS[local_gpus()[0].vendor]
        limit = f"; a launch is refused: {kind.cannot_run}" if kind.cannot_run else ""
        rows.append(("platform", f"{kind.platform}, with the {kind.backend} back end{limit}"))
    if slurm is None:
        rows.append(("Slurm", "not on this machine; submit from a login node, or with --host"))
    else:
        rows.append(
            ("Slurm", f"partitions {', '.join(partitions)}" if partitions else f"no answer: {complaint(slurm)}")
        )
    faults = stack_faults()
    if gpus and not faults and not KINDS[local_gpus()[0].vendor].cannot_run:
        default = flux.pretrain_recipe("tiny", gpu=local_gpus()[0].kind, gpu_memory_gb=local_gpus()[0].memory_gb)
        if not (faults := toolchain_faults(default)):
            report["kernel"] = kernel_trial("cuda")
            rows.append(("one kernel", report["kernel"]))
            faults = kernel_faults(report["kernel"])
    print("\n".join(f"  {name:<20}{text}" for name, text in rows), end="\n\n")
    if faults:
        raise RecipeError(faults)
    print("this Python can train")
