"""The way from a record to a rank: order, position, prefetch, and records that other tools encoded."""

import threading
import time
from collections import Counter

import pytest

from tests.checking.test_formats import SMALL, rows_of, write_tar
from tests.helpers import ROOT, recipe_of
from tests.ranks import on_ranks, trained
from tests.real_data import CAPTIONS
from tests.training.probes import record_calls
from tests.training.test_cache import prepared

MAXDIFFUSION = ROOT / "tests" / "fixtures" / "maxdiffusion"


def epochs(count, seed, number):
    from recipes.datasets.order import index_at

    return [tuple(index_at(epoch * count + place, count, seed) for place in range(count)) for epoch in range(number)]


def orders():
    return {count: epochs(count, 0, 2) for count in (1, 2, 63, 64, 65, 1000)}, epochs(1000, 1, 1), epochs(4, 0, 1200)


def test_each_epoch_is_a_fair_shuffle_of_its_own():
    ((by_count, other_seed, of_four),) = on_ranks(1, orders)
    assert all(sorted(order) == list(range(count)) for count, both in by_count.items() for order in both)
    assert len({*by_count[1000], *other_seed}) == 3
    # 24 orders, 50 times each. With 23 degrees of freedom, chi-squared passes 50 once in a thousand times.
    counts = Counter(of_four)
    assert len(counts) == 24 and sum((count - 50) ** 2 / 50 for count in counts.values()) < 50


def taken(recipe, state=None, processes=0):
    model, data, trainer, _ = recipe.build()
    calls, data.processes = record_calls(model, "data_step"), processes
    if state:
        data.load_state_dict(state)
    trainer.fit(model, data)
    return [
        pair for *_, batch in calls for pair in zip(batch["caption"], batch["timestep"].flatten().tolist(), strict=True)
    ], data.state_dict()


def test_a_saved_position_goes_on_under_another_layout_and_other_shards(tmp_path, photos):
    for number, row in enumerate(rows_of(photos)):
        write_tar(tmp_path / f"{number}.tar", [("a.png", row["image"]), ("a.txt", row["text"].encode())])
    alone = {"data": photos, "num_gpus": 1, "global_batch_size": 3, **SMALL}
    ((whole, _),) = on_ranks(1, taken, recipe_of("flux", **alone, max_steps=5, micro_batch_size=3))
    ((start, state),) = on_ranks(1, taken, recipe_of("flux", **alone, max_steps=1))
    (first, _), (second, end) = on_ranks(2, taken, recipe_of("flux", data=tmp_path, max_steps=3, **SMALL), state, 2)
    assert (start, first, second, end) == (whole[:3], whole[3::2], whole[4::2], {"position": 15})
    assert sorted(caption for caption, _ in whole[4:8]) == sorted(CAPTIONS.values()) and len(set(whole)) == 15


def prefetching():
    from recipes.backend.data import prefetch

    loaded, stuck = [], threading.Event()

    def batches(end):
        for number in range(3):
            loaded.append(threading.current_thread())
            yield {"number": number}
        end()

    failing = prefetch.Prefetcher(batches(lambda: open("/no/such/shard.tar")), 2, 1, "")  # noqa: SIM115
    assert next(failing) == {"number": 0}
    deadline = time.monotonic() + 30
    while len(loaded) < 3:  # with no further call
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert threading.current_thread() not in loaded
    assert failing.fault_within(2) is None and isinstance(failing.fault_within(3), FileNotFoundError)
    assert [next(failing), next(failing)] == [{"number": 1}, {"number": 2}]
    with pytest.raises(FileNotFoundError, match=r"shard\.tar"):
        next(failing)
    prefetch.PATIENCE = 0.5
    stalling = prefetch.Prefetcher(batches(stuck.wait), 2, 0, "--data here")
    with pytest.raises(Exception, match="--data here gave no batch"):
        [next(stalling) for _ in range(4)]
    stuck.set()


def test_batches_load_ahead_and_a_loader_that_fails_or_stalls_says_so():
    on_ranks(1, prefetching)


def read_maxdiffusions(recipes):
    import torch

    from recipes.backend.models.base import make_model

    for recipe in recipes:
        samples, shapes = make_model(recipe).samples(), recipe.architecture.feature_shapes(recipe.data)
        assert len(samples) == 2
        for name, shape in shapes.items():
            expected = 1 + torch.arange(torch.Size(shape).numel()).view(shape) % 251
            assert torch.equal(samples[1][name], expected.float()), (recipe.model, name)


def test_maxdiffusions_records_give_each_model_its_features():
    models = {"flux": ("flux", "tiny"), "sdxl": ("diffusion", "tiny"), "wan": ("diffusion", "tiny-wan")}
    recipes = [recipe_of(*model, data=MAXDIFFUSION / f"{name}.tfrec", **SMALL) for name, model in models.items()]
    for recipe in recipes:
        recipe.check()
    on_ranks(1, read_maxdiffusions, recipes)


def test_records_without_features_are_encoded_among_those_with(tmp_path, photos):
    from tfrecord.writer import TFRecordWriter

    shared = {"num_gpus": 1, "max_steps": 2, "micro_batch_size": 4, **SMALL}
    mixed = prepared(recipe_of("flux", data=photos, **shared), tmp_path / "mixed", "tfrecord", 2)
    (mixed / "manifest.json").unlink()
    writer = TFRecordWriter(str(mixed / "shard-00001.tfrecord"))
    for row in rows_of(photos)[2:]:
        writer.write({"image": (row["image"], "byte"), "text": (row["text"].encode(), "byte")})
    writer.close()
    expected = trained(recipe_of("flux", data=photos, **shared)).losses
    assert trained(recipe_of("flux", data=mixed, **shared)).losses == pytest.approx(expected, rel=1e-5)


def energon_reads(folder):
    import yaml
    from megatron.energon import WorkerConfig, get_loader, get_val_dataset
    from megatron.energon.flavors import BaseWebdatasetFactory

    names = ["0.tar", "1.tar", "2.tar", "3.tar"]
    splits = [("train", r"[0-2]\.tar"), ("val", r"3\.tar")]
    BaseWebdatasetFactory.prepare_dataset(folder, names, split_parts_patterns=splits, workers=1)
    split = yaml.safe_load((folder / ".nv-meta/split.yaml").read_text())
    (folder / ".nv-meta/split.yaml").write_text(yaml.dump(split | {"exclude": ["1.tar", "2.tar/b"]}))
    kind = {"__module__": "megatron.energon", "__class__": "CaptioningSample"}
    fields = {"image": "jpg,png", "caption": "json[texts][1]"}
    (folder / ".nv-meta/dataset.yaml").write_text(yaml.dump({"sample_type": kind, "field_map": fields}))
    workers = WorkerConfig(rank=0, world_size=1, num_workers=0)
    batches = get_val_dataset(folder, split_part="train", batch_size=1, worker_config=workers)
    return [batch.caption[0] for batch in get_loader(batches)]


def test_an_energon_set_gives_the_samples_that_energon_does(tmp_path, photos):
    from recipes.datasets.media import Media

    for number, row in enumerate(rows_of(photos)):
        parts = [{"png": row["image"], "json": f'{{"texts": ["no", "{number}{key}"]}}'.encode()} for key in "ab"]
        members = [
            (f"{key}.{kind}", data) for key, each in zip("ab", parts, strict=True) for kind, data in each.items()
        ]
        write_tar(tmp_path / f"{number}.tar", members)
    (theirs,) = on_ranks(1, energon_reads, tmp_path)
    assert [each.caption for each in Media(recipe_of("flux", data=tmp_path))] == sorted(theirs) == ["0a", "0b", "2a"]


def test_four_devices_share_one_clip_with_the_loss_of_one_rank(clips):
    shared = recipe_of("diffusion", "tiny-wan", data=clips, max_steps=3, num_gpus=4, per_device_batch_size=0.25)
    assert (shared.parallelism.cp, shared.batch.global_batch_size) == (4, 1)
    alone = trained(recipe_of("diffusion", "tiny-wan", data=clips, max_steps=3, num_gpus=1, global_batch_size=1))
    assert trained(shared).losses == pytest.approx(alone.losses, rel=1e-5)
    assert trained(shared).grad_norms == pytest.approx(alone.grad_norms, rel=1e-4)
