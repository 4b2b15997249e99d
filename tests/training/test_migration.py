"""A run whose plan has version 1 resumes with its choices as ordinary options, and with today's reading.

tests/fixtures/batches-v1.json has what the first release made of some samples. It is never made again.
"""

import json
import zlib

import pytest

from recipes.api.recipe import Recipe
from recipes.stored.plans import plan_as_json, plan_from_json
from tests.checking.test_templates import PLAIN, write_tokenizer
from tests.helpers import ROOT, dry_run, recipe_of
from tests.inputs import chat, write_lines
from tests.ranks import on_ranks, trained, trained_in

CHOICES = {"start_token": False, "family_markup": True, "pad_to_length": True}


def as_version_1(plan, data_version):
    """The first release had no data_version, and the second had 2."""
    for name in (*CHOICES, "chat_template", *(() if data_version else ("pack", "data_encoding"))):
        del plan["data"][name]
        plan["origins"].pop(name, None)
    plan["data"] |= {"data_version": data_version} if data_version else {}
    return plan | {"version": 1}


def checksum_of_the_first_sample(recipe):
    """That release padded a sample before it shifted the labels, which changes one token that is not trained."""
    from recipes.backend.models.base import make_model

    sample, length = make_model(recipe).samples()[0], recipe.data.seq_length
    tokens = ([*sample["tokens"].tolist(), sample["labels"][-1].item()] + [0] * length)[: length + 1]
    mask = (sample["loss_mask"].tolist() + [0.0] * length)[:length]
    return zlib.crc32(repr([tokens[:-1], tokens[1:], mask]).encode())


def test_an_ordinary_chat_has_the_tokens_that_the_first_release_gave_it(tmp_path):
    stored = plan_as_json(recipe_of("llm", data=write_lines(tmp_path / "a.jsonl", [chat()])))
    recipe = Recipe.of(plan_from_json(as_version_1(stored, None), tmp_path))
    expected = json.loads((ROOT / "tests" / "fixtures" / "batches-v1.json").read_text())["chats"]
    assert on_ranks(1, checksum_of_the_first_sample, recipe)[0] in expected


@pytest.mark.parametrize(
    ("data_version", "record", "choices"), [(None, chat(), CHOICES), (2, {"text": "a b"}, {"start_token": False})]
)
def test_an_old_run_resumes_with_its_choices_and_is_told_what_differs(tmp_path, data_version, record, choices):
    shared = {"data": write_lines(tmp_path / "a.jsonl", [record] * 3), "num_gpus": 1, "max_steps": 2}
    shared |= {"tokenizer": write_tokenizer(tmp_path / "words", PLAIN), "global_batch_size": 2}
    trained_in(tmp_path / "old", recipe_of("llm", **shared, **choices, stop_after=1))
    (manifest,) = tmp_path.glob("old/checkpoints/*/checkpoint.json")
    stored = json.loads(manifest.read_text())
    manifest.write_text(json.dumps(stored | {"plan": as_version_1(stored["plan"], data_version)}))

    planned = dry_run("llm --resume", tmp_path / "old").json
    assert planned["faults"] == [] and choices.items() <= planned["plan"]["data"].items()
    (said,) = (each["message"] for each in planned["warnings"] if each["rule"] == "resume-reading")
    assert "NaN" in said and ("system turns" in said) == (data_version is None)
    resumed = trained_in(tmp_path / "next", recipe_of("llm", **shared, resume=tmp_path / "old"))
    unbroken, new = (trained(recipe_of("llm", **shared, **each, save=False)).losses[1:] for each in (choices, {}))
    assert resumed.losses == unbroken != new


def test_an_old_flux_run_keeps_an_adapter_for_each_half_of_a_layer(tmp_path):
    shared = {"finetune": "lora", "num_gpus": 1, "max_steps": 3, "global_batch_size": 1, "lr": 0.01}
    trained_in(tmp_path / "old", recipe_of("flux", **shared, lora_split_output=True, stop_after=1))
    (manifest,) = tmp_path.glob("old/checkpoints/*/checkpoint.json")
    stored = json.loads(manifest.read_text())
    del stored["plan"]["tuning"]["lora_split_output"], stored["plan"]["origins"]["lora_split_output"]
    manifest.write_text(json.dumps(stored | {"plan": stored["plan"] | {"version": 1}}))
    resumed = trained_in(tmp_path / "next", recipe_of("flux", **shared, resume=tmp_path / "old"))
    unbroken, new = (trained(recipe_of("flux", **shared, lora_split_output=each)).losses[1:] for each in (True, False))
    assert resumed.losses == unbroken != new
