"""`megarecipes FAMILY`: check, then launch and follow."""

from typing import Any

from launchers.run_folder import RunFolder
from perf_scripts.planning.parser import parse
from perf_scripts.planning.verdict import judge
from perf_scripts.terminal import display, memory, samples
from perf_scripts.terminal.launch import launch, show_dry_run
from recipes.datasets.index.stamps import SHEET
from recipes.files.paths import absolute
from recipes.spec.family import find_family
from recipes.spec.faults import Fault, RecipeError


def train(arguments: list[str], report: dict[str, Any]) -> None:
    """Check a family's command line, and launch it.

    `report` is filled in on the way, so a refusal still shows the plan.
    """
    family = find_family(arguments[0])
    command = parse(family, arguments[1:])
    if command.ab is not None:
        from perf_scripts.sweeps.ab import run_ab

        return run_ab(family, command, report)
    verdict = judge(family, command)
    report |= verdict.as_json()
    if command.repeats is not None or command.fresh:
        fix = f"drop them, give --ab FLAG, or use megarecipes sweep {family.name}"
        verdict.faults.append(Fault("usage", "--repeats and --fresh have no effect on one run", fix))
    if verdict.faults:
        raise RecipeError(verdict.faults)
    shown = [] if command.show_samples is None else samples.first_samples(verdict.recipe, command.show_samples)
    if command.trace:  # before there is a run folder, since a step that fails is a refusal
        memory.show_trace(verdict, report)
    folder = None if command.dry_run else RunFolder.for_checked(verdict.recipe, verdict.launch.log_dir)
    print(display.plan(verdict), end="\n\n", flush=True)
    memory.show_context(verdict, report)
    if command.dry_run or command.show_settings:
        print(display.settings(verdict.recipe), end="\n\n")
    if shown:
        report["data"]["shown"] = [each.as_json() for each in shown]
        print(samples.as_text(shown), end="\n\n")
        if sheet := samples.write_contact_sheet(
            shown, (folder.path if folder else absolute(verdict.launch.log_dir)) / SHEET
        ):
            report["contact_sheet"] = str(sheet)
            print(f"the images, as cropped: {sheet}", end="\n\n")
    if folder is None:
        return show_dry_run(verdict)
    if verdict.launch.label:
        folder.save_label({"name": verdict.launch.label})
    launch(verdict, folder, report, command.write_only)
