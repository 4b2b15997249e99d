"""What mypy makes of a user's program."""

import re
import sys
from dataclasses import fields
from types import NoneType
from typing import get_args

from perf_scripts.cli.keywords import keywords
from tests.helpers import FAMILIES, PRESETS, ROOT, recipe_of, run

SOUND = [
    'pretrain_recipe("tiny", num_gpus=8, lr=1, fsdp=None, micro_batch_size="auto", data=Path("photos")).check()',
    'finetune_recipe(finetune="lora", freeze=["vision"]).estimate().peak_bytes + 1',
    "pretrain_recipe().architecture.parameters + 1",
]
UNSOUND = [
    f"{factory}({arguments})"
    for factory in ("pretrain_recipe", "finetune_recipe")
    for arguments in ("fsdp_dubble_buffer=True", "num_gpus=[8]", 'fsdp="yes"', "height=64, seq_length=64")
] + ["pretrain_recipe().data.hieght", "pretrain_recipe().architecture.layer_count", "pretrain_recipe().batch.size"]


def test_the_keywords_are_current():
    assert (ROOT / "recipes/api/keywords.py").read_text() == keywords(), "run python -m perf_scripts.cli.keywords"


def test_mypy_refuses_wrong_keywords_values_and_fields_of_every_factory(tmp_path):
    names = [family.name for family in FAMILIES]
    sound = [f"{name}.{line}" for name in names for line in SOUND]
    sound += [
        "flux.pretrain_recipe().architecture.joint_blocks + 1",
        "neva.pretrain_recipe().architecture.vision.hidden",
    ]
    unsound = [f"{name}.{line}" for name in names for line in UNSOUND]
    lines = ["from pathlib import Path", f"from recipes import {', '.join(names)}", *sound, *unsound]
    (tmp_path / "program.py").write_text("\n".join(lines))
    outcome = run(sys.executable, "-m", "mypy", tmp_path / "program.py", cwd=ROOT)
    refused = {lines[int(number) - 1] for number in re.findall(r"program\.py:(\d+): error", outcome.stdout)}
    assert refused == set(unsound), outcome.stdout


def test_each_optional_field_is_absent_in_some_recipe():
    recipes = [recipe_of(*preset) for preset in PRESETS] + [recipe_of("llama4", text_only=True)]
    parts = [part for recipe in recipes for part in vars(recipe).values() if hasattr(part, "__dataclass_fields__")]
    optional = [(part, each.name) for part in parts for each in fields(part) if NoneType in get_args(each.type)]
    absent = {(type(part), name) for part, name in optional if getattr(part, name) is None}
    assert {(type(part), name) for part, name in optional} == absent
