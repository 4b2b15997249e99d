"""What is checked of a user's own code and dimensions, and recipes that are changed after they were made."""

import json
import os
import shutil
import sys

import pytest

from launchers import RunFolder
from recipes import RecipeError, flux, llm
from recipes.models.llama3 import SmolLM2
from recipes.resolving.presets import preset_for
from recipes.resolving.rehearsal import rehearsal_of
from recipes.spec.family import find_family
from recipes.stored.configs import differences, in_known_form
from tests.helpers import FULL_PRESETS, ROOT, dry_run, recipe_of, run


@pytest.mark.parametrize(
    ("code", "said"),
    [
        (None, "is not a readable file"),
        ("def other(build): pass", "defines no tune"),
        ("class A:\n    def tune(self): pass", "defines no tune"),
        ("def tune(build):\n    pass\n  pass", "line 3"),
        ("def tune(build): pass\nreturn", "line 2"),
        ("def tune(): pass", "cannot be called with one argument"),
        ("def tune(model, data): pass", "cannot be called with one argument"),
        ("import beside\ndef tune(build): pass", "imports beside from beside it"),
    ],
)
def test_a_customization_that_would_fail_is_refused(tmp_path, code, said):
    (tmp_path / "beside.py").touch()
    if code:
        (tmp_path / "own.py").write_text(code)
    outcome = dry_run("llm --customize", f"{tmp_path}/own.py:tune")
    assert outcome.rules == ["customize"] and said in outcome.stderr


@pytest.mark.parametrize(
    "code",
    [b"\xef\xbb\xbfdef tune(build, more=1):\r\n    pass\r\n", b"from mine import tune", b"if 1:\n  tune = print"],
)
def test_a_customization_is_read_and_never_run(tmp_path, monkeypatch, code):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a:b.py").write_bytes(code + b"\nraise SystemExit(9)")
    report = dry_run("llm --model llama3-8b --rehearse --customize a:b.py:tune").json
    assert (report["faults"], report["plan"]["custom"]["customize"]) == ([], f"{tmp_path}/a:b.py:tune")
    assert dry_run("llm --customize a.py").rules == ["customize"]


def test_a_resumed_run_takes_the_code_as_it_was_submitted(tmp_path):
    (tmp_path / "own.py").write_text("def tune(build): pass")
    folder = RunFolder.create(recipe_of("llm", customize=f"{tmp_path}/own.py:tune"), tmp_path)
    (tmp_path / "own.py").unlink()
    report = dry_run("llm --resume", folder.path).json
    assert report["plan"]["custom"]["customize"] == f"{folder.path}/custom/own.py:tune"
    assert [fault["rule"] for fault in report["faults"]] == ["resume"]  # it has no checkpoint


def test_a_family_of_another_package_is_found_and_a_broken_one_is_named(added_family, tmp_path):
    def megarecipes(*arguments, packages=added_family):
        variables = os.environ | {"PYTHONPATH": f"{ROOT}:{packages}"}
        return run(sys.executable, "-m", "perf_scripts", *arguments, "--json", env=variables)

    assert {"family": "wide", "model": "wide-8b", "parameters": 7_650_549_760, "twin": "tiny"} in megarecipes(
        "list"
    ).json["presets"]
    assert megarecipes("wide", "--model", "wide-8b", "--tp", 3, "--dry-run").rules.count("tensor-parallel") == 1
    broken = shutil.copytree(added_family, tmp_path / "broken")
    (broken / "wide_family.py").write_text("import nothing_of_the_kind")
    assert "wide_family does not load" in megarecipes("wide", packages=broken).stderr
    assert megarecipes("flux", "--dry-run", packages=broken).status == 0


def test_replacing_gives_what_the_factory_would():
    recipe = flux.pretrain_recipe(fsdp_double_buffer=True, lr=0.5)
    assert recipe.replace(num_gpus=16, lr=None) == flux.pretrain_recipe(fsdp_double_buffer=True, num_gpus=16)
    assert recipe.replace(model="tiny").hardware.is_cpu and recipe.replace(gpu="h200").hardware.gpu_memory_gb > 100
    with pytest.raises(RecipeError, match="did you mean max_steps"):
        recipe.replace(max_step=1)


def test_all_ways_to_change_a_dimension_agree(tmp_path):
    (tmp_path / "a.yaml").write_text("architecture:\n  Text: {layers: 2, hidden: 1024}")
    ways = [
        "--arch text.layers=2,text.hidden=1024",
        "--num_layers 2 --arch Text.Hidden=1024",
        f"--config {tmp_path}/a.yaml",
    ]
    ways.append("--set architecture.text.layers=2 --hidden_size 1024")
    counts = {dry_run(f"llm --model llama3-8b {way}").json["estimate"]["parameters"] for way in ways}
    counts.add(llm.pretrain_recipe(arch={"text": {"layers": 2}, "text.hidden": 1024}).estimate().parameters)
    # Two tables and a norm; and for each block, attention with 8 of 32 heads' keys and values, the MLP and two norms.
    assert counts == {2 * 128_256 * 1024 + 1024 + 2 * (1024 * (2 * 1024 + 2 * 256) + 3 * 1024 * 14336 + 2 * 1024)}


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("llm --arch text.layer=2", "did you mean text.layers"),
        ("llm --arch text.layers=0", "a whole number from 1"),
        ("llm --arch text.layers=5000", "limit of 4,096"),
        ("llm --arch tied=perhaps", "true or false"),
        ("llm --arch text.layers=2 --num-layers 3", "as 2 and as 3"),
        ("llm --arch text.heads=3", "text.heads 3 is not a multiple of 2"),
        ("llm --arch vision.layers=2", "no field"),
        ("vlm --arch vision.gated=no", "can only be True"),
        ("flux --num_layers 3", "joint_blocks, single_blocks"),
        ("diffusion --arch channels=32,64", "three rising numbers"),
    ],
)
def test_dimensions_that_cannot_be_built_are_refused(line, said):
    outcome = dry_run(line)
    assert set(outcome.rules) == {"arch"} and said in outcome.stderr


def test_a_presets_layout_gives_way_to_other_dimensions_and_the_twin_takes_their_kind():
    recipe = recipe_of("llm", "llama3-70b", arch="text.layers=6,text.kv_groups=2")
    assert (recipe.parallelism.tp, recipe.parallelism.pp, recipe.parallelism.vp) == (2, 2, 1)
    twin = rehearsal_of(tied := recipe.replace(arch={"tied": True, "text.layers": 6}))
    assert (tied.parallelism.pp, twin.architecture.tied, twin.architecture.text.layers) == (1, True, 4)


def test_the_profiles_first_and_last_step():
    assert dry_run("llm --torch-profile -pss 5 -pso 9").json["plan"]["records"]["profile_steps"] == "5-9"


def with_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def messages(outcome):
    return [fault["message"] for fault in outcome.json["faults"] if "safetensors" not in fault["message"]]


LLAMA = {"model_type": "llama", "rms_norm_eps": 1e-5, "num_attention_heads": 32, "hidden_size": 2048}
QWEN = {"model_type": "qwen2_5_vl", "hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36}
QWEN |= {"num_attention_heads": 16, "num_key_value_heads": 2, "vocab_size": 151_936, "tie_word_embeddings": True}
QWEN |= {
    "rms_norm_eps": 1e-6,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    "sliding_window": 32768,
}
QWEN["vision_config"] = {"hidden_size": 1280, "out_hidden_size": 2048, "in_chans": 3, "tokens_per_second": 2}
TINY_LLAMA = LLAMA | {"intermediate_size": 5632, "num_hidden_layers": 22, "num_key_value_heads": 4}
LLAMA_1B = LLAMA | {"intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8, "head_dim": 64}
LLAMA_1B |= {"vocab_size": 128_256, "tie_word_embeddings": True}


@pytest.mark.parametrize(
    ("family", "config", "parameters"),
    [("llm", TINY_LLAMA, 1_100_048_384), ("llm", LLAMA_1B, 1_235_814_400), ("vlm", QWEN, 3_754_622_976)],
    ids=["TinyLlama", "Llama 3.2 1B", "Qwen2.5-VL 3B"],
)
def test_a_published_size_has_its_published_count(tmp_path, family, config, parameters):
    outcome = dry_run(f"{family} --gpu h100 --no-save --init-from", with_config(tmp_path, config))
    assert (messages(outcome), outcome.json["estimate"]["parameters"]) == ([], parameters)
    assert not isinstance(recipe_of(family, None, init_from=tmp_path).architecture, SmolLM2)
    (tmp_path / "plan.json").write_text(json.dumps(outcome.json["plan"]))
    assert dry_run(f"{family} --config", tmp_path / "plan.json").json["estimate"]["parameters"] == parameters


@pytest.mark.parametrize(("family", "model"), [each for each in FULL_PRESETS if each[1] != "dit-xl"])
def test_a_presets_own_config_gives_that_preset(tmp_path, family, model):
    with_config(tmp_path, recipe_of(family, model).architecture.published().config)
    given = {"init_from": tmp_path} | ({"tp": 2} if "qwen3" in model else {})
    if model in ("flux-kontext", "qwen-image-edit", "wan2.2-14b"):  # only their pipelines tell them from relatives
        architecture = recipe_of(family, model).architecture
        index = {"_class_name": architecture.pipeline, **architecture.pipeline_settings()}
        index |= dict.fromkeys(filter(None, architecture.published().parts), ("diffusers", "WanTransformer3DModel"))
        (tmp_path / "model_index.json").write_text(json.dumps(index))
    assert recipe_of(family, None, **given) == recipe_of(family, model, **given)


@pytest.mark.parametrize(
    ("family", "config", "said"),
    [
        ("llm", TINY_LLAMA | {"hidden_act": "gelu"}, "hidden_act is gelu"),
        ("llm", TINY_LLAMA | {"attention_dropout": 0.1}, "attention_dropout is 0.1"),
        ("llm", TINY_LLAMA | {"attention_bias": True}, "attention_bias is True"),
        ("llm", TINY_LLAMA | {"sliding_window": 64}, "sliding_window is 64"),
        ("llm", TINY_LLAMA | {"rope_parameters": {"rope_type": "yarn"}}, "rope_scaling is yarn"),
        ("llm", TINY_LLAMA | {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor is 0.5"),
        ("llm", TINY_LLAMA | {"hidden_size": "wide"}, "hidden_size is wide"),
        ("vlm", QWEN | {"use_sliding_window": True}, "text_config.use_sliding_window is True"),
        ("flux", {"_class_name": "FluxTransformer2DModel", "in_channels": 384}, "in_channels is 384"),
        ("diffusion", {"_class_name": "WanTransformer3DModel", "qk_norm": "rms_norm"}, "qk_norm is rms_norm"),
    ],
)
def test_a_key_that_is_not_followed_is_refused_by_name_or_left_to_the_librarys_class(tmp_path, family, config, said):
    with_config(tmp_path, config)
    if find_family(family).open_presets:
        assert preset_for(find_family(family), {"init_from": str(tmp_path)})[0].name == "hf"
        published = recipe_of(family).architecture.published()
        assert any(said in each for each in differences(published, in_known_form(config)))
    else:
        outcome = dry_run(f"{family} --gpu h100 --no-save --init-from", tmp_path)
        assert outcome.status == 2 and said in messages(outcome)[0]


def test_unknown_keys_are_named(tmp_path):
    outcome = dry_run("llm --gpu h100 --init-from", with_config(tmp_path, TINY_LLAMA | {"new_trick": 2}))
    warnings = {each["rule"]: each["message"] for each in outcome.json["warnings"]}
    assert warnings["config-keys"].endswith("not used: new_trick")
