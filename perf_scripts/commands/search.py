"""list the layouts that fit, by predicted step time"""

import shlex
from dataclasses import asdict
from itertools import islice
from typing import Any

from perf_scripts.planning.parser import Parser, parse
from perf_scripts.planning.verdict import judge, recipe_for_any_machine
from recipes.api.recipe import Recipe
from recipes.checks import faults_of
from recipes.checks.search import Found, search
from recipes.spec.devices import devices, size
from recipes.spec.family import Family, family_names, find_family
from recipes.spec.faults import RecipeError, did_you_mean, either, refusal, shown
from recipes.spec.options import as_typed


def run(arguments: list[str], report: dict[str, Any]) -> None:
    parser = Parser("search", __doc__)
    parser.epilog = "All flags of the preset's family work too, such as --gpu and --num-gpus. What they set is kept."
    parser.add_argument("--model", required=True, metavar="PRESET", help="a full preset")
    parser.add_argument("--top", type=int, default=10, metavar="N", help="how many to list (default: 10)")
    parsed, flags = parser.parse_known_args(arguments)
    if not 1 <= parsed.top <= 10_000:
        raise refusal("value", f"--top takes 1 to 10,000, not {parsed.top}", "--top 10")
    family, flags = _family_of(parsed.model), ["--model", parsed.model, *flags]
    base = recipe_for_any_machine(family, parse(family, flags))
    if base.hardware.gpu not in devices():
        fix = did_you_mean(base.hardware.gpu, devices(), f"--gpu {either(devices())}")
        raise refusal(
            "gpu", f"the speed of {shown(base.hardware.gpu)} is not known", f"{fix} (or list it in devices.yaml)"
        )
    sound = (each for each in search(base) if not faults_of(each.plan, read_files=False))
    if not (found := list(islice(sound, parsed.top))):
        raise RecipeError([fault for fault in faults_of(base) if fault.rule != "state-fits"] or _none(base).faults)
    layouts = [_describe(each, base, flags) for each in found]
    # The flags that a search only passes on, such as the data's and Slurm's, are checked once.
    if faults := judge(family, parse(family, [*shlex.split(layouts[0]["command"])[2:], "--dry-run"])).faults:
        raise RecipeError(faults)
    report["layouts"] = layouts
    print(f"{base.model} on {base.hardware}, global batch {base.batch.global_batch_size}; all figures are predictions")
    print(f"{'seconds':>9}{'compute':>9}{'waits':>7}{'bubble':>8}{'peak':>10}")
    for each, row in zip(found, layouts, strict=True):
        compute, waits, bubble = (part / each.time.total for part in vars(each.time).values())
        shares = f"{compute:>9.0%}{waits:>7.0%}{bubble:>8.0%}"
        print(f"{each.time.total:>9.2f}{shares}{size(row['peak_bytes']):>10}  {row['command']}")


def _family_of(model: str) -> Family:
    families = map(find_family, family_names())
    full = {preset.name: family for family in families for preset in family.presets if not preset.is_twin}
    if (name := model.strip().lower()) not in full:
        fix = did_you_mean(name, full, f"--model {either(full)}")
        raise refusal("model", f"--model {shown(model)} is not a full preset", fix)
    return full[name]


def _none(base: Recipe) -> RecipeError:
    message = f"no layout of {base.model} fits {base.hardware} with a global batch of {base.batch.global_batch_size}"
    return refusal("search", message, "more GPUs, --finetune lora, or fewer fixed flags")


def _describe(found: Found, base: Recipe, flags: list[str]) -> dict[str, Any]:
    recipe = Recipe.of(found.plan)
    device = {"gpu": recipe.hardware.gpu, "num_gpus": recipe.hardware.num_gpus}
    chosen = [as_typed(name, value) for name, value in {**device, **found.settings}.items() if not base.was_given(name)]
    return {
        **found.settings,
        "peak_bytes": recipe.estimate().peak_bytes,
        "predicted_seconds": found.time.total,
        "predicted_parts": asdict(found.time),
        "command": " ".join([shlex.join(["megarecipes", recipe.family, *flags]), *chosen]),
    }
