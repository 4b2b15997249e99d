"""show every preset"""

from typing import Any

from perf_scripts.planning.parser import Parser
from perf_scripts.terminal import display
from recipes.spec.family import family_names, find_family


def run(arguments: list[str], report: dict[str, Any]) -> None:
    Parser("list", __doc__).parse_args(arguments)
    families = [find_family(name) for name in family_names()]
    print(display.presets(families))
    report["presets"] = [
        {"family": family.name, "model": preset.name, "parameters": preset.architecture.parameters, "twin": preset.twin}
        for family in families
        for preset in family.presets
    ]
