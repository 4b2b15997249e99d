"""Each format, as its own library writes it, and as it is found after a failed copy."""

import gzip
import io
import json
import shutil
import struct
import tarfile
import tracemalloc

import numpy
import pyarrow
import pyarrow.parquet
import pytest
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import PyRecordReader_New
from tensorboard.util.tensor_util import make_ndarray
from tfrecord.reader import tfrecord_loader
from tfrecord.writer import TFRecordWriter

from recipes.datasets.formats.example import example_of
from recipes.datasets.formats.tfrecord import framed
from recipes.datasets.images import open_rgb
from recipes.datasets.media import Media
from recipes.datasets.records import Tensor
from recipes.datasets.selection import Selection
from recipes.datasets.text.documents import Documents
from recipes.datasets.text.forms import MEDIUM
from tests.checking.test_datasets import messages
from tests.helpers import ROOT, dry_run, faults, recipe_of
from tests.real_data import CAPTIONS, exchange

SMALL = {"height": 32, "width": 32, "text_length": 2}
FLUX_RECORDS = ROOT / "tests" / "fixtures" / "maxdiffusion" / "flux.tfrec"


def rows_of(photos):
    return [{"image": (photos / f"{name}.png").read_bytes(), "text": caption} for name, caption in CAPTIONS.items()]


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def write_webdataset(folder, rows):
    import webdataset

    with webdataset.ShardWriter(str(folder / "%02d.tar"), maxcount=3, verbose=0) as writer:
        for number, row in enumerate(rows):
            writer.write({"__key__": f"s{number}", "png": row["image"], "txt": row["text"], "json": {"width": 1}})
    (folder / "00.parquet").write_text("img2dataset leaves a table of addresses beside each tar")


def write_parquet(folder, rows):
    for name, part in {"train-0": rows[:3], "train-1": rows[3:], "test-0": rows}.items():
        table = pyarrow.Table.from_pylist([{"Image": row["image"], "Caption": row["text"]} for row in part])
        pyarrow.parquet.write_table(table, folder / f"{name}.parquet", row_group_size=2)


def write_saved_dataset(folder, rows):
    import datasets

    train = datasets.Dataset.from_list([row | {"image": {"bytes": row["image"], "path": None}} for row in rows])
    train = train.cast_column("image", datasets.Image())
    datasets.DatasetDict(test=train.select([0]), train=train).save_to_disk(folder, num_shards={"train": 2, "test": 1})


def write_tfrecord(folder, rows):
    writer = TFRecordWriter(str(folder / "data.tfrecord-00000-of-00001"))
    for row in rows:
        writer.write({"image": (row["image"], "byte"), "text": (row["text"].encode(), "byte"), "label": (-1, "int")})
    writer.close()


WRITERS = [write_webdataset, write_parquet, write_saved_dataset, write_tfrecord]


@pytest.mark.parametrize("write", WRITERS)
def test_each_format_gives_the_samples_of_the_folder_and_says_that_it_encodes_them(tmp_path, photos, write):
    write(tmp_path, rows_of(photos))
    found = [(open_rgb(each.file).tobytes(), each.caption) for each in Media(recipe_of("flux", data=tmp_path))]
    assert found == [(open_rgb(photos / f"{name}.png").tobytes(), caption) for name, caption in CAPTIONS.items()]
    outcome = dry_run("flux --data", tmp_path).json
    assert outcome["faults"] == [] and "4 of the 4 records read lack latents" in outcome["warnings"][-1]["message"]


@pytest.mark.parametrize("write", WRITERS)
def test_each_format_names_all_its_bad_samples_or_counts_them(tmp_path, photos, write):
    rows = rows_of(photos)
    rows[0]["image"], rows[3]["text"] = rows[0]["image"][:-200], " "
    write(tmp_path, rows)
    unreadable, uncaptioned = faults("flux", data=tmp_path)
    assert f"{tmp_path}/" in unreadable.message and "1 image without a caption" in uncaptioned.message
    outcome = dry_run("flux --skip-bad --data", tmp_path).json
    assert outcome["faults"] == [] and "skipping 2 of 4 samples" in str(outcome["warnings"])


@pytest.mark.parametrize("write", WRITERS)
def test_a_shard_that_was_cut_short_is_named_even_without_the_data_check(tmp_path, photos, write):
    write(tmp_path, rows_of(photos))
    shard = max(path for path in tmp_path.rglob("*") if path.stat().st_size > 10_000)
    shard.write_bytes(shard.read_bytes()[: shard.stat().st_size // 2])
    assert str(shard) in messages("flux", data=tmp_path, data_check=False)


def test_a_tar_of_a_folder_as_people_make_it(tmp_path, photos):
    image, litter = rows_of(photos)[0]["image"], [("./._a.PNG", b"x"), ("__MACOSX/a.png", b"x")]
    members = [("./a.PNG", image), ("./b.png", image), *litter, ("./b.txt", b"caf\xe9\r\n"), ("./a.TXT", b"a")]
    shard = write_tar(tmp_path / "a.TAR", [*members, ("./a.pkl", b"never unpickled")])
    assert [each.caption for each in Media(recipe_of("flux", data=shard, data_encoding="cp1252"))] == ["a", "café"]
    (tmp_path / "b.tar.gz").write_bytes(gzip.compress(shard.read_bytes()))
    assert "while compressed: b.tar.gz" in messages("flux", data=tmp_path)
    shard.write_bytes(shard.read_bytes().replace(b"./b.txt", b"./c.txt"))
    assert f"with a corrupt header: {shard} at byte" in messages("flux", data=shard)


def test_clips_and_conversations_in_shards(tmp_path, photos, clips):
    write_tar(tmp_path / "clips.tar", [("a.mp4", (clips / "coffee.mp4").read_bytes()), ("a.txt", b"coffee")])
    assert faults("diffusion", "tiny-wan", data=tmp_path / "clips.tar") == []
    assert "shorter than --frames 13" in messages("diffusion", "tiny-wan", data=tmp_path / "clips.tar", frames=13)
    image, turns = rows_of(photos)[0]["image"], exchange("<image>q", "a")
    write_tar(tmp_path / "a.tar", [("a.png", image), ("a.json", json.dumps({"conversations": turns}).encode())])
    table = pyarrow.Table.from_pylist([{"images": [{"bytes": image}], "conversations": turns}])
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    for shard in (tmp_path / "a.tar", tmp_path / "a.parquet"):
        document = Documents(recipe_of("neva", data=shard).data)[0]
        assert ([turn.text for turn in document.turns], document.media[0].source.getvalue()) == (
            [f"{MEDIUM}q", "a"],
            image,
        )
        assert faults("neva", data=shard) == []


def test_features_as_arrays_and_as_nested_lists(tmp_path):
    shapes = {"latents": (16, 4, 4), "prompt_embeds": (2, 64), "pooled_prompt_embeds": (32,)}
    random = numpy.random.default_rng(0)
    rows = [{name: random.random(shape, numpy.float32) for name, shape in shapes.items()} for _ in range(3)]
    members = []
    for number, row in enumerate(rows):
        for name, array in row.items():
            numpy.save(saved := io.BytesIO(), numpy.asfortranarray(array) if number else array)
            members.append((f"{number}.{name}.npy", saved.getvalue()))
    table = pyarrow.Table.from_pylist([{name: array.tolist() for name, array in row.items()} for row in rows])
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    for shard, dtype in {write_tar(tmp_path / "a.tar", members): "f4", tmp_path / "a.parquet": "f8"}.items():
        recipe = recipe_of("flux", data=shard, **SMALL)
        assert recipe.data.encoded
        for found, row in zip(Media(recipe), rows, strict=True):
            assert all(found[name][1:] == (shapes[name], row[name].astype(dtype).tobytes()) for name in shapes)
        assert "latents of shape [16, 4, 4], where this recipe takes [16, 8, 8]" in messages("flux", data=shard)
        assert "with no image, only latents" in messages("flux", data=shard, **SMALL, encoded=False)
    held = write_tar(tmp_path / "held.tar", members[:3])
    assert len(Selection(Media(recipe_of("flux", data=tmp_path / "a.tar", val_data=held, **SMALL)), None, False)) == 2


def test_encoded_is_refused_where_there_are_no_features(photos):
    assert "--encoded needs latents" in messages("flux", data=photos, encoded=True)


def test_other_readers_take_our_tfrecords(tmp_path):
    arrays = [numpy.random.default_rng(seed).random((3, 200), numpy.float32) for seed in range(2)]
    path = tmp_path / "a.tfrecord"
    path.write_bytes(b"".join(framed(example_of({"x": Tensor("F32", a.shape, a.tobytes())})) for a in arrays))
    found = [make_ndarray(TensorProto.FromString(bytes(each["x"]))) for each in tfrecord_loader(str(path), None)]
    assert numpy.array_equal(found, arrays)
    reader = PyRecordReader_New(str(path))  # this one verifies both checksums
    for _ in arrays:
        reader.GetNext()


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda record: record[:-1], "cut short"),
        (lambda record: record[:5], "cut short"),
        (lambda record: b"\xff" + record[1:], "with a corrupt length"),
        (lambda record: record[:99] + b"rot" + record[102:], "with a wrong checksum"),
        (lambda record: framed(b"\xff" * 20), "with no tf.train.Example"),
    ],
)
def test_a_bad_tfrecord_is_named_with_its_offset(tmp_path, damage, complaint):
    whole, path = FLUX_RECORDS.read_bytes(), tmp_path / "a.tfrec"
    second = 16 + struct.unpack_from("<Q", whole)[0]
    path.write_bytes(whole[:second] + damage(whole[second:]))
    assert messages("flux", data=path, **SMALL) == f"1 record {complaint}: {path} at byte {second}"


def test_a_compressed_tfrecord_is_refused_whatever_its_name(tmp_path):
    (tmp_path / "a.tfrec").write_bytes(gzip.compress(FLUX_RECORDS.read_bytes()))
    assert "while compressed" in messages("flux", data=tmp_path)


def test_the_index_of_a_set_takes_no_memory(tmp_path):
    def held(copies):
        (tmp_path / "a.tfrec").write_bytes(FLUX_RECORDS.read_bytes() * copies)
        recipe = recipe_of("flux", data=tmp_path, **SMALL)
        tracemalloc.start()
        media, (_, peak) = Media(recipe), tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert len(media) == 2 * copies
        return peak

    assert held(5000) < held(500) + 10_000


def test_a_rehearsal_sets_features_aside_and_says_so(tmp_path):
    from recipes.resolving.rehearsal import not_exercised, rehearsal_of

    recipe = recipe_of("flux", "flux-dev", data=shutil.copy(FLUX_RECORDS, tmp_path), skip_bad=True)
    assert rehearsal_of(recipe).data == recipe_of("flux").data and "--data" in not_exercised(recipe)[-1]
