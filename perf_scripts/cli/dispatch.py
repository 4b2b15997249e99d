"""`megarecipes COMMAND`: picks the command, and turns its report into JSON and an exit status."""

import contextlib
import io
import json
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import recipes
from perf_scripts import commands
from perf_scripts.cli.train import train
from perf_scripts.planning.parser import SECRETS_TAKEN, take_secrets
from perf_scripts.planning.verdict import with_variables
from recipes.spec.family import added_families, built_in_names, family_names, find_family, modules_in
from recipes.spec.faults import RecipeError, did_you_mean, refusal, shown

EXIT_STATUS = {"failed": 1, "cancelled": 1, "regressed": 1, "refused": 2, "interrupted": 130}  # 0 for every other state
COMMANDS = modules_in(Path(commands.__file__).parent)


def dispatch(typed: list[str]) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a file's name need not be valid text
    arguments, secrets = take_secrets(typed)
    if not arguments or arguments[0] in ("-h", "--help"):
        print(_usage())
        return 0 if arguments else 2
    if arguments[0] == "--version":
        print(recipes.__version__)
        return 0
    as_json = "--json" in arguments and not {"-h", "--help", "--help-all"} & set(arguments)
    report: dict[str, Any] = {"state": "checked", "faults": [], "warnings": [], "plan": None, "estimate": None}
    secrets |= {SECRETS_TAKEN: " ".join(secrets)} if secrets else {}
    try:
        with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout), with_variables(secrets):
            try:
                _run(arguments, report)
            except RecipeError as error:
                _refuse(arguments, error, report)
    except KeyboardInterrupt:
        report["state"] = "interrupted"
    if as_json:
        print(json.dumps(report, indent=2))
    return EXIT_STATUS.get(report["state"], 0)


def _run(arguments: list[str], report: dict[str, Any]) -> None:
    name = arguments[0]
    if name not in (*built_in_names(), *COMMANDS) and name not in (known := [*family_names(), *COMMANDS]):
        raise refusal(
            "usage", f"there is no command {shown(name)}", did_you_mean(name, known, "see megarecipes --help")
        )
    if name in COMMANDS:
        _command(name).run(arguments[1:], report)
    else:
        train(arguments, report)


def _refuse(arguments: list[str], error: RecipeError, report: dict[str, Any]) -> None:
    """Show the faults. Those of a family's command end with a command line that passes, if one is found."""
    from perf_scripts.planning.advice import Advice, advise  # an accepted plan has no need of it

    advice = Advice(error.faults)
    if arguments[0] not in COMMANDS:
        with contextlib.suppress(RecipeError):  # there is no such family
            advice = advise(find_family(arguments[0]), arguments[1:], error.faults)
    print(advice, file=sys.stderr)
    report |= {"state": "refused", **advice.as_json()}


def _command(name: str) -> ModuleType:
    return import_module(f"{commands.__name__}.{name}")


def _usage() -> str:
    summaries = {name: find_family(name).summary for name in built_in_names()}
    summaries |= {name: f"the family of {entry.value}" for name, entry in added_families().items()}
    summaries |= {name: str(_command(name).__doc__) for name in COMMANDS}
    lines = "\n".join(f"  {name:<11}{summary}" for name, summary in summaries.items())
    return f"usage: megarecipes COMMAND [flags]\n\n{lines}\n\nmegarecipes COMMAND --help lists a command's flags."
