"""Buckets and caption dropout, on ranks."""

import pytest

from tests.helpers import recipe_of
from tests.inputs import flag, planned, refused, write_clock, write_pair, write_shapes
from tests.ranks import on_ranks, trained, trained_in
from tests.training.probes import fit_with, record_calls
from tests.training.test_cache import prepared
from tests.training.test_compiled import KINDS, compiled_run
from tests.training.test_layouts import DIT, FLUX, WAN, assert_same_training

BUCKETS = {"buckets": True, "global_batch_size": 2, "max_steps": 4}  # an epoch
ALONE = {"num_gpus": 1, "global_batch_size": 1}
LATENTS = {"wide": (12, 20), "tall": (20, 12), "square": (16, 16)}  # at 128 pixels


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("shapes"))


def batches_seen(model, trainer):
    calls = record_calls(model, "data_step")
    return lambda: [
        (caption, tuple(batch["latents"].shape[-2:])) for *_, batch in calls for caption in batch["caption"]
    ]


@pytest.mark.parametrize("twin", [FLUX, ("diffusion", "tiny"), WAN, DIT], ids="-".join)
def test_all_ranks_have_one_shape_in_a_step(shapes, twin):
    recipe = recipe_of(*twin, data=shapes, **BUCKETS, height=128, width=128, **({"frames": 1} if twin == WAN else {}))
    first, second = on_ranks(2, fit_with, recipe, batches_seen)
    assert [shape for _, shape in first] == [shape for _, shape in second]
    assert all(shape == LATENTS[caption.split()[0]] for caption, shape in first + second)
    assert len({caption for caption, _ in first + second}) == 6


def test_buckets_train_alike_in_another_layout_after_a_resume_and_compiled(tmp_path, shapes):
    alone = trained(recipe_of(*FLUX, data=shapes, **BUCKETS, num_gpus=1))
    tuned = recipe_of(*FLUX, data=shapes, **BUCKETS, fsdp_double_buffer=True, compile=True, save_every=2)
    run, graphs, _ = on_ranks(2, compiled_run, tuned, "eager", tmp_path)[0]
    assert_same_training(run, alone)
    assert graphs == [KINDS[FLUX] + 1] * 4  # with free sizes, torch tells an input that is a view apart
    trained_in(tmp_path / "half", recipe_of(*FLUX, data=shapes, **BUCKETS, num_gpus=1, stop_after=2))
    resumed = trained_in(tmp_path / "rest", recipe_of(*FLUX, data=shapes, **BUCKETS, resume=tmp_path / "half"))
    assert resumed.losses == pytest.approx(alone.losses[2:], rel=1e-5)


@pytest.mark.parametrize("format", ["safetensors", "tfrecord"])
def test_a_cache_keeps_its_buckets_and_its_trigger(tmp_path, shapes, format):
    raw = recipe_of(*FLUX, data=shapes, **BUCKETS, trigger="zq", num_gpus=1)
    cache = prepared(raw, tmp_path / "cache", format)
    assert (
        trained(recipe_of(*FLUX, data=cache, **BUCKETS | {"buckets": None}, num_gpus=1)).losses == trained(raw).losses
    )
    assert planned("flux --trigger zq --data", cache)["said"] == ""
    assert "prepared with --trigger zq" in refused("flux --trigger other --data", cache)
    assert "prepared with --buckets" in refused("flux --no-buckets --data", cache)
    assert "no effect on samples that are encoded already" in refused("flux --caption-dropout 0.1 --data", cache)


def captions_drawn(recipe):
    from recipes.backend.data.module import Stream
    from recipes.backend.models.base import make_model

    model = make_model(recipe)
    stream = Stream(model.samples(), recipe.training.seed, model.noise)
    return [stream[position]["caption"] for position in range(400)]


def test_caption_dropout_empties_its_share_and_leaves_the_rest(shapes):
    kept, dropped = (
        on_ranks(1, captions_drawn, recipe_of(*FLUX, data=shapes, caption_dropout=share))[0] for share in (0.0, 0.25)
    )
    assert "" not in kept and 74 < dropped.count("") < 126  # three standard deviations
    assert all(caption in ("", other) for caption, other in zip(dropped, kept, strict=True))


@pytest.fixture(scope="module")
def lengths(tmp_path_factory):
    """At 16 frames a second, clips of 20, 12 and 6 frames; a still; and a clip's cover."""
    write_pair((folder := tmp_path_factory.mktemp("lengths")) / "still.png", "1", flag(64, 64))
    for frames, taken in ((20, 17), (12, 9), (6, 5)):
        write_clock(folder / f"{frames}.mkv", [number / 16 for number in range(frames)])
        (folder / f"{frames}.txt").write_text(str(taken))
    flag(64, 64).save(folder / "20.jpg")
    return folder


def lengths_seen(model, trainer):
    calls = record_calls(model, "data_step")
    return lambda: {(int(batch["caption"][0]), batch["latents"].shape[2]) for *_, batch in calls}


@pytest.mark.parametrize(("twin", "frames"), [(WAN, 17), (DIT, 33)], ids=str)
def test_stills_and_clips_of_several_lengths_train_together(lengths, twin, frames):
    """Wan's VAE keeps the first frame, and joins the rest in fours. The DiT takes 30 frames a second."""
    (seen,) = on_ranks(1, fit_with, recipe_of(*twin, data=lengths, **BUCKETS | ALONE, frames=frames), lengths_seen)
    assert seen == ({(17, 5), (9, 3), (5, 2), (1, 1)} if twin == WAN else {(17, 9), (9, 5), (5, 3), (1, 1)})


def test_a_cache_keeps_the_lengths_of_clips(tmp_path, lengths):
    shared = BUCKETS | ALONE | {"frames": 17}
    cache = prepared(raw := recipe_of(*WAN, data=lengths, **shared), tmp_path / "cache", "safetensors")
    assert trained(recipe_of(*WAN, data=cache, **shared)).losses == trained(raw).losses


def test_short_clips_are_refused_without_buckets_and_a_cover_is_named(lengths):
    assert "give --buckets" in refused("diffusion --model tiny-wan --frames 17 --data", lengths)
    said = planned("diffusion --model tiny-wan --frames 17 --buckets --data", lengths)["said"]
    assert "1 image with the name of a clip, left out: 20.jpg" in said
