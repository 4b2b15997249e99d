"""run a matrix of settings in turns, and compare them"""

import os
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from perf_scripts.planning.parser import FRESH, REPEATS, Command, Parser, parse
from perf_scripts.sweeps.cells import Checker
from perf_scripts.sweeps.matrix import axes_of_file, axis_of_flag, combinations
from perf_scripts.sweeps.sweep import run_sweep, show_results
from recipes.spec.family import family_names, find_family
from recipes.spec.faults import refusal, shown
from recipes.spec.yaml import plain_key, read_yaml

DEFAULT_REPEATS = 3
FILE_VERSION = "1"
OWN_KEYS = ("version", "family", "matrix", "repeats")


def run(arguments: list[str], report: dict[str, Any]) -> None:
    first = arguments[0] if arguments and not arguments[0].startswith("-") else None
    parsed, flags = _parser().parse_known_args(arguments[bool(first) :])
    family, files = None, parsed.config
    if first and (first in family_names() or not (os.path.exists(first) or "." in first)):
        family = find_family(first).name
    elif first:
        files = [first, *files]
    if len(files) > 1:
        raise refusal("repeated", "a sweep reads one file", "put the matrix and the other settings in one")
    content = _content(Path(os.path.expanduser(files[0]))) if files else {}
    axes = axes_of_file(content["matrix"], Path(files[0])) if "matrix" in content else []
    varied = [axis_of_flag(text) for text in parsed.vary]
    axes = [axis for axis in axes if axis[0] not in dict(varied)] + varied  # flags win over the file
    if family and str(content.get("family") or family).strip().lower() != family:
        raise refusal("config", f"{files[0]} is for {shown(content['family'])}", f"drop {family} from the command")
    typed = parsed.repeats or content.get("repeats") or DEFAULT_REPEATS
    repeats = REPEATS.accept(REPEATS.parse(typed) if isinstance(typed, str) else typed)
    flags += [word for model in parsed.model for word in ("--model", model)]
    own_keys = () if "architecture" in content else OWN_KEYS  # a saved plan is read whole

    @cache
    def command_for(name: str) -> Command:
        command = parse(find_family(name), flags)
        if command.ab is not None:
            raise refusal("usage", "--ab is a sweep of its own", "use --vary")
        return replace(command, config=files[0] if files else None, sweep_keys=own_keys, fresh=parsed.fresh)

    model = parsed.model[0] if parsed.model else content.get("model")
    checker = Checker(family or content.get("family"), lambda family: command_for(family.name), model)
    checked = checker.check(combinations(axes))
    command = command_for(checked.cells[0].verdict.recipe.family if checked.cells else family_names()[0])
    if sweep := run_sweep(checked, repeats, command, report):
        show_results(sweep, report)


def _parser() -> Parser:
    parser = Parser("sweep", __doc__)
    parser.usage = "%(prog)s [FAMILY | FILE] [--vary OPTION=A,B ...] [flags]"
    parser.epilog = "All flags of the family work too, such as --dry-run and Slurm's. They hold for every cell."
    many: dict[str, Any] = {"action": "append", "default": []}
    parser.add_argument("--vary", **many, metavar="OPTION=A,B", help="an axis: any option, model or family")
    parser.add_argument("--config", **many, metavar="FILE", help="a config file with a `matrix`; the same as FILE")
    parser.add_argument("--model", **many, metavar="PRESET", help="the preset of every cell")
    parser.add_argument(REPEATS.flag, metavar="N", help=f"runs of each cell (default: {DEFAULT_REPEATS})")
    parser.add_argument(FRESH.flag, action="store_true", help=FRESH.help)
    return parser


def _content(path: Path) -> dict[str, Any]:
    content = {plain_key(key): value for key, value in read_yaml(path).items()}
    if (version := content.get("version") or FILE_VERSION) != FILE_VERSION:
        message = f"{path} has version {shown(version)}, and this release reads version {FILE_VERSION}"
        raise refusal("config", message, "upgrade megarecipes")
    return content
