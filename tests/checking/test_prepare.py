"""What a cache must match, and what `megarecipes prepare` refuses. tests/fixtures holds a cache of each version."""

import json
import shutil
from dataclasses import replace

import pytest
from safetensors.numpy import load_file

from recipes import RecipeError
from recipes.datasets.cache import MANIFEST, read_manifest, settings_of, source_digest
from recipes.datasets.media import Media
from tests.checking.test_datasets import messages
from tests.helpers import ROOT, dry_run, faults, recipe_of

VERSION_1 = ROOT / "tests" / "fixtures" / "cache-v1"
SIZES = {"height": 16, "width": 16, "text_length": 2}
FLAGS = "flux --height 16 --width 16 --text-length 2"


@pytest.fixture(params=["safetensors", "tfrecord"])
def cache(request, tmp_path):
    return shutil.copytree(VERSION_1 / request.param, tmp_path / "cache")


def rewrite(cache, **changes):
    (cache / MANIFEST).write_bytes(replace(read_manifest(cache), **changes).as_bytes())


def test_a_cache_of_version_1_holds_what_safetensors_reads_in_it(cache):
    recipe = recipe_of("flux", data=cache, **SIZES)
    recipe.check()
    shards = [load_file(path) for path in sorted(VERSION_1.glob("safetensors/shard-*"))]
    for name in ("latents", "prompt_embeds", "pooled_prompt_embeds", "original_size"):
        expected = [row.tobytes() for shard in shards for row in shard[name]]
        assert [bytes(sample[name].data) for sample in Media(recipe)] == expected and len(expected) == 3


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"height": 32}, "with --height 16, and this recipe has --height 32"),
        ({"text_length": 8}, "with --text-length 2, and this recipe has --text-length 8"),
        ({"precision": "bf16"}, "with --precision fp32, and this recipe has --precision bf16"),
        ({"encoders": "an/other"}, "seeded encoders, and this recipe has --encoders an/other"),
    ],
)
def test_a_cache_must_match_the_recipe(cache, options, complaint):
    (fault,) = faults("flux", data=cache, **SIZES | options)
    assert complaint in fault.message


def test_a_cache_of_another_model_is_refused(cache):
    assert "and tiny-dit takes {'latents': [16, 1, 2, 2]" in messages("diffusion", "tiny-dit", data=cache, **SIZES)


def test_local_encoders_may_move_and_may_not_change(cache, tmp_path):
    sizes = recipe_of("flux").architecture.encoder_sizes()
    for (part, key), size in sizes.items():
        (tmp_path / "a" / part).mkdir(parents=True)
        (tmp_path / "a" / part / "config.json").write_text(json.dumps({key: size}))
    (tmp_path / "a/vae/model.safetensors").write_text("weights")
    rewrite(cache, **settings_of(recipe_of("flux", data=cache, encoders=tmp_path / "a", **SIZES)))
    assert faults("flux", data=cache, encoders=shutil.copytree(tmp_path / "a", tmp_path / "b"), **SIZES) == []
    (tmp_path / "a/vae/model.safetensors").write_text("weighty")
    assert "have changed since" in messages("flux", data=cache, encoders=tmp_path / "a", **SIZES)
    shutil.rmtree(tmp_path / "a")
    assert faults("flux", data=cache, encoders=tmp_path / "a", **SIZES) == []


def test_the_estimate_counts_no_encoder_with_a_cache(cache, photos):
    assert [
        recipe_of("flux", "flux-dev", data=data, encode_once=False).estimate().bytes.encoders > 0
        for data in (photos, cache)
    ] == [
        True,
        False,
    ]


def test_a_damaged_cache_is_named(cache):
    first, last = sorted(cache.glob("shard-*"))
    last.write_bytes(last.read_bytes()[:-1])
    assert f"cut short: {last} at byte" in messages("flux", data=cache, **SIZES, data_check=False)
    first.write_bytes(first.read_bytes()[:-20] + b"rot" + first.read_bytes()[-17:])
    assert f"wrong checksum: {first} at byte" in messages("flux", data=cache, **SIZES)
    last.unlink()
    assert f"of 2 shards, it lacks {last.name}" in messages("flux", data=cache, **SIZES)


@pytest.mark.parametrize(("content", "complaint"), [('{"version": 2}', "has version 2"), ("{", "not a whole")])
def test_an_unreadable_manifest_is_named(cache, content, complaint):
    (cache / MANIFEST).write_text(content)
    assert complaint in messages("flux", data=cache, **SIZES)


def test_prepare_goes_on_only_with_what_it_began(cache, photos, tmp_path):
    data = shutil.copytree(photos, tmp_path / "data")
    rewrite(cache, source_digest=source_digest(data))
    line = f"prepare {FLAGS} --data {data} --out {cache} --format {read_manifest(cache).format}"
    assert dry_run(line, "--shard-size", 2).status == 0
    assert dry_run(line).json["faults"][0]["fix"].startswith("--shard-size 2")
    (data / "coffee.txt").write_text("tea")
    assert "from other files" in dry_run(line, "--shard-size", 2).stderr


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("llm --data {photos} --out {new}", "takes diffusion or flux first"),
        ("flux --data {photos}", "needs --data and --out"),
        ("flux --data {photos} --out {photos}/cache", "is within --data"),
        ("flux --data {photos} --out {new} --log-dir {photos}/runs", "--log-dir is within --data"),
        ("flux --data {photos} --out {clips}", "holds other files"),
        ("flux --data {photos} --out {clips}/coffee.txt/a", "not a folder that you can write to"),
        ("flux --data {photos} --out {new} --fsdp", "unknown argument '--fsdp'"),
        ("flux --data {photos} --out {new} --format zip", "safetensors or tfrecord"),
        ("flux --data {clips} --out {new}", "holds no images"),
        ("flux --data /a --out b --host login", "b is relative"),
    ],
)
def test_prepare_refuses(tmp_path, photos, clips, line, complaint):
    outcome = dry_run("prepare " + line.format(photos=photos, clips=clips, new=tmp_path / "new"))
    assert outcome.status == 2 and complaint in outcome.stderr and not (tmp_path / "new").exists()


def test_prepare_takes_the_trainings_config_and_needs_no_room_for_the_model(tmp_path, photos):
    (tmp_path / "a.yaml").write_text(f"model: flux-dev\ntp: 4\nheight: 512\ndata: {photos}\ncontainer_image: a.sqsh")
    outcome = dry_run(f"prepare flux --config {tmp_path}/a.yaml --num-gpus 1 --out {tmp_path}/new").json
    assert (outcome["faults"], outcome["plan"]["data"]["height"]) == ([], 512)
    assert f"mkdir -p {tmp_path}/new\n" in outcome["sbatch"] and f",{tmp_path}/new:{tmp_path}/new" in outcome["sbatch"]


def test_a_worker_refuses_a_cache_that_no_check_could_read(cache):
    with pytest.raises(RecipeError, match="prepared with --height 16"):
        Media(recipe_of("flux", data=cache))


def test_a_cache_with_buckets_holds_them_one_after_another():
    recipe = recipe_of("flux", data=VERSION_1 / "buckets", height=32, width=32, text_length=2)
    recipe.check()
    shards = [load_file(path)["latents"] for path in sorted(VERSION_1.glob("buckets/shard-*"))]
    assert [shard.shape for shard in shards] == [(1, 16, 4, 4), (2, 16, 2, 8), (1, 16, 2, 8)] and recipe.data.buckets
    assert [bytes(each["latents"].data) for each in Media(recipe)] == [
        row.tobytes() for shard in shards for row in shard
    ]
