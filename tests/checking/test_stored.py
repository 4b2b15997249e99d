"""What a release stored must open in every later one. tests/fixtures holds a run folder of each version."""

import json
import shutil

import pytest

from launchers import RunFolder
from recipes import RecipeError, flux
from recipes.stored.plans import plan_as_json, read_plan
from tests.helpers import PRESETS, ROOT, recipe_of

VERSION_1 = ROOT / "tests" / "fixtures" / "run-v1"


@pytest.mark.parametrize(("family", "model"), PRESETS)
def test_a_plan_gives_its_recipe_back(tmp_path, family, model):
    recipe = recipe_of(family, model, finetune="lora", recompute_modules="mlp", recompute="selective", seed=0)
    (tmp_path / "plan.json").write_text(json.dumps(plan_as_json(recipe)))
    stored = RunFolder(tmp_path).recipe()
    assert (stored, stored.origins) == (recipe, recipe.origins)


def test_a_run_folder_of_version_1_opens():
    folder = RunFolder(VERSION_1)
    assert folder.recipe() == flux.pretrain_recipe("tiny", fsdp_double_buffer=True, max_steps=2)
    result = folder.result()
    assert (result["state"], result["effective"]["fsdp_double_buffer"]) == ("succeeded", True)
    assert result["losses"] == [step["loss"] for step in folder.steps()] == pytest.approx([2.27356, 2.30897], abs=1e-3)


def test_a_plan_of_version_2_opens():
    plan = read_plan(VERSION_1.with_name("plan-v2.json"))
    assert (plan.model, plan.tuning.token_ids, plan.data.start_token, plan.data.pack) == (
        "tiny",
        [259, 261],
        True,
        False,
    )


def test_the_launch_flags_of_version_1_open(tmp_path):
    for source, name in (
        (VERSION_1 / "plan.json", "plan.json"),
        (VERSION_1.with_name("launch-v1.json"), "launch.json"),
    ):
        shutil.copy(source, tmp_path / name)
    command = f"megarecipes flux --resume {tmp_path} --account vision --label 'first try'"
    assert RunFolder(tmp_path).resume_command() == command


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ('{"version": 99}', "version 99"),
        ("{", "cannot read"),
        ("[]", "version None"),
        ('{"version": 1}', "not a whole"),
    ],
)
def test_an_unreadable_plan_is_named(tmp_path, content, complaint):
    (tmp_path / "plan.json").write_text(content)
    with pytest.raises(RecipeError, match=complaint):
        read_plan(tmp_path / "plan.json")


def test_a_torn_last_line_of_metrics_is_left_out(tmp_path):
    folder = RunFolder.create(flux.pretrain_recipe("tiny"), tmp_path)
    (folder.path / "metrics.jsonl").write_text('{"version": 1, "step": 1, "loss": 2.5}\n{"version": 1, "st')
    assert (folder.result()["state"], folder.result()["losses"]) == ("unfinished", [2.5])
