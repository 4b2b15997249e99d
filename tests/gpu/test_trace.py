"""`--trace`, and the quick estimate against it."""

import json
import os
from dataclasses import replace
from statistics import median

import pytest

from recipes.estimate import step_time
from recipes.spec.devices import BUILT_IN
from recipes.spec.options import as_typed
from tests.helpers import FULL_PRESETS, ROOT, dry_run, recipe_of
from tests.ranks import on_ranks

TRACED = ROOT / "docs" / "traced-peaks.json"
MOST_LOW, MOST_HIGH = 0.02, 0.05
LORA = {"finetune": "lora"}
CASES = [(*preset, options) for preset in FULL_PRESETS for options in ({}, LORA)]
CASES += [
    ("flux", "flux-dev", options)
    for options in ({"compile": False}, {"compile": False} | LORA, {"fsdp_double_buffer": True}, {"nccl_ub": True})
]


def name_of(model, options):
    return " ".join([model, *(as_typed(name, value) for name, value in options.items())])


def traced(line, *more):
    outcome = dry_run(line, *more, "--trace")
    assert outcome.status == 0, outcome.stderr
    return outcome.json["trace"]


def assert_estimated(found):
    assert -MOST_LOW <= found["estimated_peak_bytes"] / found["peak_bytes"] - 1 <= MOST_HIGH


@pytest.mark.parametrize(("family", "model", "options"), CASES, ids=[name_of(*case[1:]) for case in CASES])
def test_the_estimate_has_not_drifted_from_the_recorded_traces(family, model, options):
    """Tracing them all takes half an hour. After a change to a preset, run `python benchmarks/traces.py PRESET`."""
    recorded = json.loads(TRACED.read_text())["plans"][name_of(model, options)]
    assert_estimated(recorded | {"estimated_peak_bytes": recipe_of(family, model, **options).estimate().peak_bytes})


def test_the_searchs_times_are_near_those_of_the_recorded_traces(monkeypatch):
    """A trace takes the host to be always ahead."""
    monkeypatch.setattr(step_time, "BLOCK_SECONDS", 0)
    recorded, misses = json.loads(TRACED.read_text())["plans"], []
    for family, model, options in CASES:
        seconds = step_time.step_time(recipe_of(family, model, **options), BUILT_IN["h100"]).total
        misses.append(abs(seconds / recorded[name_of(model, options)]["modelled_seconds"] - 1))
    assert median(misses) < 0.05 and max(misses) < 0.25


def test_one_process_is_the_first_and_the_last_stage_of_512_ranks():
    """The estimate was not fitted to this plan."""
    found = traced("llama4 --model llama4-maverick --num-layers 8 --text-only --pp 2 --ep 64")
    assert (found["device"], found["differences"]) == ("emulated", [])
    assert_estimated(found)


WITNESS = """
import json, os, time, torch
from lightning.pytorch.callbacks import LambdaCallback

def customize(build):
    seen = {"samples": 0}

    def end(trainer, model):
        found = {type(each).__name__: each for each in trainer.callbacks}
        seen.update(steps=trainer.global_step, validated=found["Validator"].loss is not None)
        seen.update(samples=len(list(found["Sampler"].folder.glob("samples/*"))), loggers=len(found["Sampler"].loggers))
        seen.update(ranks=torch.distributed.get_world_size(), saved=found["Checkpointer"].saved_at > seen["began"])
        open(os.environ["WITNESS"], "w").write(json.dumps(seen))

    began = lambda *_: seen.update(began=time.monotonic())
    build.trainer.callbacks.append(LambdaCallback(on_train_start=began, on_train_end=end))
"""


def test_the_users_data_is_trained_validated_sampled_and_saved_and_nothing_is_left(tmp_path, photos, monkeypatch):
    """FLUX dev's encoders are in no cache here. They hold 10.1 GB, and so does the estimate."""
    for name, folder in {"WITNESS": "seen.json", "HF_HUB_CACHE": "hub", "TORCHINDUCTOR_CACHE_DIR": "kernels"}.items():
        monkeypatch.setenv(name, str(tmp_path / folder))
    (tmp_path / "own.py").write_text(WITNESS)
    line = "flux --model flux-dev --arch joint_blocks=4 --arch single_blocks=8 --fsdp-double-buffer --no-compile"
    more = ["--data", photos, "--val-fraction", 0.25, "--sample-prompt", "a cat", "--tensorboard"]
    more += ["--customize", f"{tmp_path}/own.py:customize", "--log-dir", tmp_path / "runs"]
    found = traced(line, *more)
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert seen | {"began": 0} == {
        "steps": 2,
        "validated": True,
        "samples": 2,
        "loggers": 0,
        "saved": True,
        "ranks": 8,
        "began": 0,
    }
    assert_estimated(found)
    assert sorted(os.listdir(tmp_path)) == ["own.py", "seen.json"]
    assert not [key for key in found if "loss" in key or ("second" in key and "modelled" not in key)]
    # The estimate has neither the encoders nor the scores that attention makes again in backward.
    assert 1 < 8 * found["flops"] / dry_run(line, *more).json["estimate"]["flops_per_step"] < 1.5
    assert found["modelled_seconds"] == pytest.approx(sum(found["modelled_parts"].values()))
    assert found["collective_bytes"].keys() >= {"AllGather", "ReduceScatter"}


def test_a_model_whose_encoders_do_not_fit_beside_it_is_traced_without_them(photos):
    line = "flux --model flux-dev --arch joint_blocks=1 --arch single_blocks=1 --no-compile --num-gpus 1 --gpu l4"
    found = traced(f"{line} --global-batch-size 1 --encode-once --no-save --data", photos)
    assert found["tensor_bytes"] < found["estimated_tensor_bytes"] + 2e9  # they would add 10 GB


def encoder_parameters(family, model):
    from unittest import mock

    from torch import nn

    from recipes.backend.data.encoders import Pipeline, _in_use
    from recipes.backend.models.base import make_model
    from recipes.backend.tracing.weights import without_weights

    recipe = recipe_of(family, model, kernels="torch")
    with without_weights, mock.patch.object(nn.Module, "to_empty", lambda module, device: module):
        encode = make_model(recipe).encoders(
            Pipeline(replace(recipe, data=replace(recipe.data, encoders="no/such-pipeline")))
        )
    counts = {key[1]: sum(weight.numel() for weight in each.parameters()) for key, each in _in_use.items()}
    return encode and (sum(counts.values()) - counts["vae"], counts["vae"])


@pytest.mark.parametrize(("family", "model"), [("flux", "flux-dev"), ("diffusion", "sdxl"), ("diffusion", "wan-14b")])
def test_encoders_that_are_not_at_hand_have_the_published_sizes(family, model):
    published = recipe_of(family, model).architecture.encoders[:2]
    assert on_ranks(1, encoder_parameters, family, model)[0] == pytest.approx(published, rel=0.005)


def test_the_longest_chats_are_traced_and_published_weights_are_not_fetched(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    chats = [{"prompt": "Count.", "completion": "one two " * (900 if number == 77 else 2)} for number in range(200)]
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps(each) + "\n" for each in chats))
    line = "llm --init-from HuggingFaceTB/SmolLM2-135M-Instruct --gpu rtx-4090 --num-gpus 1 -f lora --no-compile --data"
    found = traced(line, tmp_path / "chats.jsonl")
    # 1,830 tokens keep about 1.3 GB for backward, beside 0.4 GB of state. A short chat would keep a few MB.
    assert found["tensor_bytes"] > 1.2e9
    assert list(tmp_path.rglob("tokenizer.json")) and not list(tmp_path.rglob("*.safetensors"))


def test_what_does_not_fit_is_refused(tmp_path):
    (tmp_path / "own.py").write_text("import torch\ndef hoard(build):\n    torch.empty(30 * 10**9, device='cuda')\n")
    line = "llm --model tiny --gpu h100 --no-compile --trace --customize"
    outcome = dry_run(line, f"{tmp_path}/own.py:hoard")
    assert (outcome.status, outcome.rules) == (2, ["trace"])
    assert "ran out of the" in outcome.stderr and f"{tmp_path}/own.py:3" in outcome.stderr


def test_a_failure_that_only_a_gpu_has_is_refused_with_its_line_through_an_overlay(tmp_path, overlay):
    """The overlay's Python has the oldest torch, for CUDA 12. The fault comes in the second step."""
    hook = "lambda trainer, *_: trainer.global_step and torch.ones(2).cuda() + torch.ones(2)"
    lines = ["import torch", "from lightning.pytorch.callbacks import LambdaCallback", "def mix(build):"]
    lines += [f"    build.trainer.callbacks.append(LambdaCallback(on_train_batch_start={hook}))"]
    (tmp_path / "own.py").write_text("\n".join(lines))
    line = "flux --model tiny --gpu a100 --fsdp-double-buffer --no-compile --trace --overlay"
    outcome = dry_run(line, overlay, "--customize", f"{tmp_path}/own.py:mix")
    assert (outcome.status, outcome.rules) == (2, ["trace"])
    assert f"{tmp_path}/own.py:4: RuntimeError: Expected all tensors to be on the same device" in outcome.stderr
    assert "Traceback" not in outcome.stderr


def test_a_machine_without_a_compiler_is_told_so(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "no-such-cc")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert "--compile needs a C compiler" in dry_run("llm --model tiny --gpu h100 --trace").stderr
    assert "is built with a C compiler" in dry_run("llm --model tiny --gpu h100 --no-compile --trace").stderr
