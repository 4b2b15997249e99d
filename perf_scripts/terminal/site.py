"""`megarecipes doctor` on Slurm: submits the job that examines a site, and shows what it found."""

import sys
from dataclasses import asdict, replace
from typing import Any

from launchers.network import TCP
from launchers.slurm.doctor import Examination, submit_examination
from launchers.slurm.findings import Findings
from perf_scripts.planning.config import merge
from perf_scripts.planning.parser import parse
from perf_scripts.planning.verdict import Verdict, judge, with_variables
from perf_scripts.terminal.launch import follow, outcome
from recipes.checks.installed import version_of
from recipes.spec.devices import GB
from recipes.spec.family import family_names, find_family
from recipes.spec.faults import Fault, RecipeError, plural, refusal, table

# The faults that the job is there to find, or that only training would meet.
LEFT_TO_THE_JOB = ("stack", "site", "compiler", "nsys", "disk", "download")


def examine_site(arguments: list[str], report: dict[str, Any]) -> None:
    verdict = _verdict(arguments)
    recipe, cluster, launch = verdict.recipe, verdict.cluster, verdict.launch
    assert cluster
    with with_variables(launch.variables):
        job = submit_examination(recipe, cluster, launch)
    print(f"submitted job {job.id}, on {job.folder.recipe().hardware}; its logs are in {job.folder.path}", flush=True)
    report |= follow(job)
    examination = Examination.of(job.folder)
    if not examination.reports:
        print(f"\n{outcome(report, job.folder)}", file=sys.stderr)
        return
    findings, faults = examination.findings(cluster), examination.faults(recipe, cluster, launch)
    if report["state"] == "succeeded" or findings.faults(recipe, cluster):
        findings.remember(cluster, launch)
    warnings = findings.warnings(job.folder.recipe(), cluster)
    first = examination.reports[0]
    measured = {name: first.get(name) for name in ("cuda", "nccl", "infiniband", "backend", "bus_bytes_per_second")}
    site = asdict(findings) | measured | {"paths": examination.paths, "ranks": examination.ranks}
    report |= {"site": site, "state": "failed" if faults else "succeeded"}
    report |= {"faults": [each.as_json() for each in faults], "warnings": [each.as_json() for each in warnings]}
    print("\n" + "\n".join(f"  {name:<20}{text}" for name, text in _rows(findings, site)), end="\n\n")
    for noun, found in {"warning": warnings, "fault": faults}.items():
        if found:
            print(f"{plural(len(found), noun)}\n{table(found)}\n")
    print("this site cannot run the plan" if faults else "this site can train")


def _verdict(arguments: list[str]) -> Verdict:
    """The launch that the flags describe. Without a family, it is that of a twin."""
    names_family = arguments[0] in family_names()
    family = find_family(arguments[0] if names_family else family_names()[0])
    command = parse(family, arguments[names_family:])
    if command.dry_run or command.rehearse or command.write_only or command.ab or command.values.get("detach"):
        raise refusal("usage", "the doctor submits one job, and waits for it", "drop the flag that says otherwise")
    if not names_family:
        twin: dict[str, Any] = {"model": "tiny", "gpu": "h100"}
        given = merge(family, command).values
        command = replace(command, values={k: v for k, v in twin.items() if k not in given} | command.values)
    verdict = judge(family, replace(command, dry_run=True))
    faults = [fault for fault in verdict.faults if fault.rule not in LEFT_TO_THE_JOB]
    if not verdict.cluster:
        faults.append(Fault("usage", "the doctor takes flags only for a job on Slurm", "--launcher slurm"))
    if not version_of("nemo_run"):
        faults.append(Fault("nemo-run", "launching needs nemo-run", "pip install '.[submit]' in the checkout"))
    if faults:
        raise RecipeError(faults)
    return verdict


def _rows(findings: Findings, site: dict[str, Any]) -> list[tuple[str, str]]:
    stack, devices = findings.stack, findings.devices
    rows = [("Python", f"{stack.python} on {findings.machine}, {stack.executable}")]
    rows += [(name, version or "not installed") for name, version in stack.packages.items()]
    rows += [(name, f"does not load: {error}") for name, error in findings.import_errors.items()]
    rows.append(("CUDA, NCCL", f"{site['cuda'] or 'none'}, {site['nccl'] or 'none'}"))
    seen = f"{len(devices)} x {devices[0]} on a node" if devices else "none that torch can use"
    rows.append(("GPUs", "not asked for" if devices is None else seen))
    rows += [("one kernel", findings.kernel)] if findings.kernel else []
    rows.append(("InfiniBand library", "found" if site["infiniband"] else "not found"))
    if site["backend"]:
        chosen = {TCP: "TCP", None: "none between nodes"}.get(findings.network, findings.network)
        rows.append(("network", f"{chosen}, by NCCL" if site["backend"] == "nccl" else "TCP, by gloo"))
    if speed := site["bus_bytes_per_second"]:
        kind = "GPUs" if site["backend"] == "nccl" else "CPU ranks"
        rows.append(("all-reduce", f"{speed / GB:.3g} GB/s of bus bandwidth, over {site['ranks']} {kind}"))
    for path, by_node in site["paths"].items():
        same = len(set(by_node.values())) == 1
        access = next(iter(by_node.values())) if same else ", ".join(f"{a} on {node}" for node, a in by_node.items())
        rows.append(("path", f"{'the run folder' if path == '.' else path}: {access}"))
    return rows
