"""Caches: made once, whole after any kill, and trained on as the files themselves are."""

import json
import os
import random
import shutil
import signal
import tempfile
import threading
import time
from pathlib import Path

import pytest

from recipes.datasets.cache import Cache
from tests.helpers import faults, recipe_of
from tests.ranks import on_ranks, trained, trained_in
from tests.real_data import CAPTIONS
from tests.training.probes import probed


def _prepare(recipe, out, format="safetensors", shard_size=3):
    from recipes.backend.prepare import prepare

    steps = []
    prepare(recipe, steps.append, str(out), format, shard_size)
    return steps


def prepared(recipe, out, *layout):
    recipe.check()
    on_ranks(recipe.hardware.num_gpus, _prepare, recipe, out, *layout)
    return out


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def many(tmp_path_factory, photos):
    """Twenty samples that all differ."""
    folder = tmp_path_factory.mktemp("many")
    for number, (name, caption) in enumerate(5 * list(CAPTIONS.items())):
        shutil.copy(photos / f"{name}.png", folder / f"{number:02}.png")
        (folder / f"{number:02}.txt").write_text(f"{number}: {caption}")
    return folder


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, many):
    return prepared(recipe_of("flux", data=many, num_gpus=1), tmp_path_factory.mktemp("unbroken"), "safetensors", 2)


@pytest.mark.parametrize(
    ("family", "model", "precision"),
    [("flux", "tiny", "bf16"), ("diffusion", "tiny", "fp32"), ("diffusion", "tiny-wan", "fp32")],
)
def test_the_folder_its_cache_and_its_tfrecords_give_the_same_losses(tmp_path, real_data, family, model, precision):
    def recipe(data, num_gpus=1):
        return recipe_of(
            family, model, data=data, num_gpus=num_gpus, max_steps=3, global_batch_size=2, precision=precision
        )

    folder = real_data(family, model)
    cache = prepared(recipe(folder, num_gpus=2), tmp_path / "cache")
    records = prepared(recipe(cache), tmp_path / "records", "tfrecord", 2)
    assert trained(recipe(cache)).losses == trained(recipe(records)).losses == trained(recipe(folder)).losses
    if family == "flux":
        direct = prepared(recipe(folder), tmp_path / "direct", "tfrecord", 2)
        assert contents(direct) | {"manifest.json": b""} == contents(records) | {"manifest.json": b""}


@pytest.mark.parametrize(
    ("family", "model", "options"),
    [
        ("flux", "tiny", {"num_gpus": 2, "caption_dropout": 0.5, "val_fraction": 0.25, "val_every": 3}),
        ("diffusion", "tiny", {"num_gpus": 1, "buckets": True}),
        ("diffusion", "tiny-wan", {"num_gpus": 1}),
    ],
)
def test_encoding_once_gives_the_same_losses_and_leaves_no_features(tmp_path, real_data, family, model, options):
    recipe = recipe_of(family, model, data=real_data(family, model), max_steps=3, global_batch_size=2, **options)
    once, live = trained_in(tmp_path, recipe.replace(encode_once=True)), trained(recipe)
    assert once.losses == pytest.approx(live.losses, rel=1e-5)
    assert once.steps[-1].get("val_loss", 0) == pytest.approx(live.steps[-1].get("val_loss", 0), rel=1e-5)
    assert not (tmp_path / "encoded").exists()


def encoders_alive(model, trainer):
    import gc

    from diffusers import AutoencoderKL
    from transformers import PreTrainedModel

    return lambda: any(issubclass(type(each), AutoencoderKL | PreTrainedModel) for each in gc.get_objects())


def test_with_a_cache_no_encoder_is_loaded(many, unbroken):
    recipes = [recipe_of("flux", data=data, num_gpus=1, max_steps=1) for data in (many, unbroken)]
    assert [probed(recipe, encoders_alive) for recipe in recipes] == [True, False]


def _prepare_until_killed(recipe, out, files, seconds):
    def kill():
        while not out.exists() or len(os.listdir(out)) < files:
            time.sleep(0.001)
        time.sleep(seconds)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=kill, daemon=True).start()
    _prepare(recipe, out, "safetensors", 2)


@pytest.mark.parametrize("seed", range(2))
def test_a_prepare_that_was_killed_goes_on_to_the_same_cache(tmp_path, many, unbroken, seed):
    out, chance = tmp_path / "cache", random.Random(seed)
    with pytest.raises(AssertionError, match="died"):
        point = chance.randint(3, 7), chance.uniform(0, 0.02)
        on_ranks(2, _prepare_until_killed, recipe_of("flux", data=many), out, *point)
    assert "is unfinished" in faults("flux", data=out)[0].message
    kept = {path: path.stat().st_mtime_ns for path in out.glob("shard-*")}
    (out / ".shard-00009.safetensors.draft").write_bytes(os.urandom(10**6))  # as if killed within a write too
    prepared(recipe_of("flux", data=many, num_gpus=1 + seed), out, "safetensors", 2)
    assert contents(out) == contents(unbroken)
    assert kept and {path: path.stat().st_mtime_ns for path in kept} == kept


def _as_a_job_of_its_own(work, *args):
    os.environ["MASTER_PORT"] = "0"
    os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    return work(*args)


def test_two_jobs_fill_one_cache_and_training_leaves_it_as_it_is(tmp_path, many, unbroken):
    out = tmp_path / "cache"
    out.mkdir()
    (out / ".mine").write_text("a user's")
    reports = on_ranks(
        2, _as_a_job_of_its_own, _prepare, recipe_of("flux", data=many, num_gpus=1), out, "safetensors", 2
    )
    assert [steps[-1]["done"] for steps in reports] == [20, 20]
    changed = out.stat().st_mtime_ns
    trained(recipe_of("flux", data=out, max_steps=1))
    assert contents(out) == contents(unbroken) | {".mine": b"a user's"} and out.stat().st_mtime_ns == changed


def test_skipped_samples_are_counted_and_the_rest_are_as_without_them(tmp_path, many, unbroken):
    data = shutil.copytree(many, tmp_path / "data")
    (data / "00a.png").write_bytes((many / "00.png").read_bytes()[:900])
    (data / "00a.txt").write_text("cut short")
    for name in ("07a.png", "19a.png"):
        shutil.copy(many / "00.png", data / name)
    out = prepared(recipe_of("flux", data=data, skip_bad=True), tmp_path / "cache", "safetensors", 2)
    assert (Cache(out).manifest.samples, json.loads((out / "manifest.json").read_text())["skipped"]) == (20, 3)
    assert contents(out) | {"manifest.json": b""} == contents(unbroken) | {"manifest.json": b""}


def test_a_corrupt_record_stops_every_rank_with_its_file(tmp_path, unbroken):
    out = shutil.copytree(unbroken, tmp_path / "cache")
    with open(out / "shard-00004.safetensors", "r+b") as file:
        file.seek(2000)
        file.write(b"rot!")
    with pytest.raises(AssertionError, match=r"wrong checksum: \S+shard-00004.safetensors at byte \d+"):
        trained(recipe_of("flux", data=out, data_check=False, max_steps=5))


def test_a_cache_is_as_private_as_its_source(photos):
    with tempfile.TemporaryDirectory() as name:
        (home := Path(name)).chmod(0o755)
        source = shutil.copytree(photos, home / "photos")
        source.chmod(0o755)
        for kind, mode in {"public": 0o644, "private": 0o600}.items():
            next(source.glob("*.txt")).chmod(mode)
            cache = prepared(recipe_of("flux", data=source, num_gpus=1), home / kind)
            assert {path.stat().st_mode & 0o777 for path in cache.iterdir()} == {mode}
