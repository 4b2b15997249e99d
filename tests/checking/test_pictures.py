"""Folders of images and clips, as the dry run shows them."""

import io
import math
import tarfile
from collections import Counter

import pytest
from hypothesis import given, strategies
from PIL import Image

from recipes.datasets.images import open_rgb, upright_size
from recipes.datasets.order import BucketOrder
from recipes.datasets.videos import first_frames
from recipes.models.buckets import buckets
from tests.inputs import flag, planned, refused, write_clock, write_lines, write_pair


@pytest.fixture
def show(tmp_path_factory, tmp_path):
    def shown(line="flux"):
        return planned(f"{line} --show-samples 99 --data", tmp_path, "--log-dir", tmp_path_factory.mktemp("runs"))

    return shown


def captions(found):
    return Counter(each["caption"] for each in found["data"]["shown"])


def test_kohyas_folders_give_repeats_and_captions(tmp_path, show):
    write_pair(tmp_path / "img" / "10_zq kettle" / "a.png", "on a stove", suffix=".caption")
    write_pair(tmp_path / "img" / "10_zq kettle" / "b.png", None)
    write_pair(tmp_path / "img" / "1_kettle" / "a.png", "a kettle")
    write_pair(tmp_path / "2024_holiday" / "a.png", "a beach")
    found = show()
    assert captions(found) == {"on a stove": 10, "zq kettle": 10, "a kettle": 1, "a beach": 1}
    assert found["data"]["samples"] == 22 and "10 samples with no caption file" in found["said"]


def test_the_trigger_fills_its_mark_or_starts_the_caption(tmp_path, show):
    for index, caption in enumerate(["a [Trigger] on a stove", "a stove", "my z\\q", "az\\q"]):
        write_pair(tmp_path / f"{index}.png", caption)
    assert "1 sample with [trigger] in the caption" in show()["said"]
    write_pair(tmp_path / "bare.png", None)
    assert list(captions(show("flux --trigger z\\q"))) == [
        "a z\\q on a stove",
        "z\\q, a stove",
        "my z\\q",
        "z\\q, az\\q",
        "z\\q",
    ]


@pytest.mark.parametrize("has_table", [False, True])
def test_held_out_splits_are_left_out_and_named(tmp_path, show, has_table):
    names = ["train/test_tube.png", "test/a.png", "Validation/a.png"]
    for name in names:
        write_pair(tmp_path / name, None if has_table else name)
    if has_table:
        write_lines(tmp_path / "metadata.jsonl", [{"file_name": name, "text": name, "score": 5} for name in names])
    found = show()
    assert list(captions(found)) == names[:1] and "Validation/a.png" in found["said"] and "test/a.png" in found["said"]
    assert ("'score' in 1 sample" in found["said"]) == has_table


def test_every_format_of_pillows_is_read_and_every_other_file_is_named(tmp_path, show):
    for name, kind in {"a.jpg": "JPEG", "b.avif": "AVIF", "c.jfif": "JPEG", "d.TGA": "TGA", "e.gif": "GIF"}.items():
        write_pair(tmp_path / name, name, format=kind)
    write_pair(tmp_path / "favicon.ico", None)
    (tmp_path / "f.HEIC").write_bytes(b"ftypheic")
    (tmp_path / "f.txt").write_text("a flag")
    (tmp_path / "a.caption").write_text("another")
    found = show()
    assert list(captions(found)) == ["a.jpg", "b.avif", "c.jfif", "d.TGA", "e.gif"]
    assert sorted(line.partition(": ")[2].partition(";")[0] for line in found["said"].splitlines()) == [
        "a.caption",
        "f.HEIC",
        "f.txt",
        "favicon.ico",
    ]


def test_the_members_of_a_shard_are_used_or_named(tmp_path, show):
    flag().save(avif := io.BytesIO(), "AVIF")
    members = {"a.avif": avif.getvalue(), "a.txt": "é".encode("cp1252"), "a.cls": b"7", "a.json": b'{"text": "b"}'}
    with tarfile.open(tmp_path / "a.tar", "w") as shard:
        for name, content in members.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            shard.addfile(member, io.BytesIO(content))
    assert "a.txt in" in refused("flux --data", tmp_path)
    found = show("flux --data-encoding cp1252")
    assert list(captions(found)) == ["é"] and "'.cls' in 1 sample, 'text beside .txt' in 1 sample" in found["said"]


def test_captions_in_other_code_pages_are_each_named(tmp_path):
    for name, (text, encoding) in {
        "chinese": ("炉子上的水壶", "gbk"),
        "russian": ("чайник", "cp1251"),
        "good": ("é", "utf-8"),
    }.items():
        write_pair(tmp_path / f"{name}.png", text.encode(encoding))
    said = refused("flux --data", tmp_path)
    assert "chinese.txt, line 1" in said and "russian.txt, line 1" in said and "--data-encoding" in said
    assert planned("flux --skip-bad --data", tmp_path)["data"]["left_out"] == 2


def test_a_phones_200_megapixels_are_read_and_the_limit_is_named(tmp_path):
    write_pair(tmp_path / "phone.jpg", image=Image.new("L", (16320, 12240), 90))
    assert planned("flux --data", tmp_path)["data"]["samples"] == 1
    assert open_rgb(tmp_path / "phone.jpg").getpixel((9, 9)) == (90, 90, 90)
    (tmp_path / "phone.jpg").write_bytes(b"P5 16385 16384 255 ")
    assert "above the limit of 268,435,456 pixels" in refused("flux --data", tmp_path)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif"])
def test_the_size_of_a_turned_image_is_that_of_its_pixels(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    flag(64, 32).save(path := tmp_path / f"a.{suffix}", exif=exif)
    assert upright_size(path) == upright_size(path, decode=False) == open_rgb(path).size[::-1] == (64, 32)


def test_a_portrait_keeps_its_head_in_a_bucket_and_else_is_a_warning(tmp_path, show):
    image = flag(90, 160)
    image.paste((0, 220, 0), (0, 0, 90, 32))
    write_pair(tmp_path / "a.png", "x" * 40, image)
    plain, kept = show(), show("flux --buckets")
    assert "1 sample cropped about the centre by more than 20%" in plain["said"] and "cropped" not in kept["said"]
    assert kept["data"]["shown"] == [{"caption": "x" * 31, "height": 80, "width": 48, "file": str(tmp_path / "a.png")}]
    greens = [
        dict(map(reversed, Image.open(each["contact_sheet"]).getcolors(9999))).get((0, 220, 0), 0)
        for each in (plain, kept)
    ]
    assert greens[0] == 0 and greens[1] > 48 * 8
    assert kept["data"]["truncated"] == 1  # the twin takes 32 bytes


def test_buckets_at_a_megapixel_are_among_those_that_sdxl_was_trained_on():
    """Podell et al., "SDXL", appendix I."""
    found = buckets((1024, 1024), 16)
    assert {(1024, 1024), (896, 1152), (832, 1216), (768, 1344), (1344, 768)} <= set(found) and len(found) <= 13
    assert all(0.93 < height * width / 1024**2 <= 1 for height, width in found)


def test_context_parallelism_must_suit_every_bucket(photos):
    line = "diffusion --model tiny-dit --num-gpus 2 --cp 2"
    assert planned(f"{line} --data", photos) and "1 x 3 x 5 = 15 patches" in refused(f"{line} --buckets --data", photos)


@given(strategies.lists(strategies.integers(0, 3), min_size=1, max_size=12), strategies.integers(1, 5))
def test_a_step_has_one_bucket_and_every_sample_comes_equally_often(members, batch):
    order = BucketOrder(members, batch, seed=1)
    steps = [[order(step * batch + place) for place in range(batch)] for step in range(len(members))]
    assert all(len({members[index] for index in step}) == 1 for step in steps)
    assert Counter(index for step in steps for index in step) == dict.fromkeys(range(len(members)), batch)


def test_the_steps_of_buckets_are_shuffled():
    members = [0] * 50 + [1] * 50
    first, second = ([members[BucketOrder(members, 2, seed)(2 * step)] for step in range(50)] for seed in (1, 2))
    assert first != second and 5 < sum(first[:25]) < 20


@pytest.mark.parametrize(
    "times",
    [
        *([n / rate for n in range(2 * rate)] for rate in (8, 16, 30, 60)),
        [n / 60 for n in range(10)] + [n / 15 for n in range(3, 30)],
    ],
)
def test_frames_are_taken_by_time(tmp_path, times):
    write_clock(tmp_path / "a.mkv", times)
    greys = [frame.getpixel((0, 0))[0] for frame in first_frames(tmp_path / "a.mkv", 99, 16)]
    assert len(greys) == 32
    for index, grey in enumerate(greys):
        assert math.isclose(abs(grey / 100 - index / 16), min(abs(time - index / 16) for time in times), abs_tol=0.006)


def test_a_clip_is_short_by_its_time_and_a_slow_one_is_named(tmp_path):
    write_clock(tmp_path / "a.mkv", [n / 60 for n in range(15)])
    (tmp_path / "a.txt").write_text("a clock")
    assert "shorter than --frames 5 at 16 a second: a.mkv (4)" in refused("diffusion --model tiny-wan --data", tmp_path)
    write_clock(tmp_path / "a.mkv", [0, 0.25])
    assert "fewer than 16 frames a second" in planned("diffusion --model tiny-wan --data", tmp_path)["said"]


def test_pairs_for_a_model_that_cannot_edit_are_not_mended_by_dropping_them(tmp_path):
    said = refused("flux --model flux-dev --control-data", tmp_path)
    assert "a --model that starts from an image" in said and "drop --control-data" not in said
