"""What trainers of image models keep in a folder beside the pictures, and pictures as a viewer shows them."""

import json
import os
import struct
from fractions import Fraction

import av
import numpy
import pytest
from PIL import Image

from recipes.datasets.images import open_rgb
from recipes.datasets.videos import first_frames
from tests.helpers import call
from tests.inputs import flag, planned, refused, write_lines, write_pair


def captions(*flags):
    return [each["caption"] for each in planned("flux --show-samples 99", *flags)["data"]["shown"]]


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "header", "cell", "expected"),
    [
        ("tsv", "file_name\ttext", '"Starry Night" by van Gogh', '"Starry Night" by van Gogh'),
        ("tsv", "file_name\ttext", '"Stop"', '"Stop"'),
        ("tsv", "file_name\ttext", '"""Starry Night"", framed"', '"Starry Night", framed'),  # as pandas writes it
        ("tsv", '"file_name"\t"text"', '"a cat"', "a cat"),  # as R writes it
        ("csv", "file_name,text", '"Starry Night" by van Gogh', '"Starry Night" by van Gogh'),
        ("csv", "file_name,text", ' "Starry Night" at dusk', '"Starry Night" at dusk'),
        ("csv", "file_name,text", '"a, ""b"", c" ', 'a, "b", c'),
    ],
)
def test_quotes_that_are_a_part_of_a_caption_stay(tmp_path, name, header, cell, expected):
    write_pair(tmp_path / "set" / "a.png", None)
    (tmp_path / "set" / f"metadata.{name}").write_text(f"{header}\na.png{',' if name == 'csv' else chr(9)}{cell}\n")
    assert captions("--data", "set") == [expected]


def test_a_long_caption_in_a_table_is_read_and_shown_as_it_is_cut(tmp_path):
    write_pair(tmp_path / "set" / "a.png", None)
    (tmp_path / "set" / "metadata.csv").write_text("file_name,text\na.png," + "x" * 200_000)
    assert captions("--data", "set", "--text-length", 8) == ["x" * 7]


def test_each_caption_of_a_list_is_a_sample(tmp_path):
    rows = [{"file_name": "a.png", "text": ["a1", "a2", "a3"]}, {"file_name": "b.png", "text": 1984}]
    for index, row in enumerate(rows):
        write_pair(tmp_path / "set" / row["file_name"], None, flag().rotate(10 * index))
    write_lines(tmp_path / "set" / "metadata.jsonl", rows)
    assert captions("--data", "set") == ["a1", "1984", "a2", "a3"]
    assert captions("--data", "set", "--val-fraction", 0.5) in (["a1", "a2", "a3"], ["1984"])


def test_regularisation_images_do_not_get_the_trigger(tmp_path):
    write_pair(tmp_path / "set" / "img" / "2_kettle" / "0.png", "on a stove")
    write_pair(tmp_path / "set" / "Reg" / "1_kettle" / "0.png", None)
    assert sorted(captions("--data", "set", "--trigger", "zq")) == ["kettle", "zq, on a stove", "zq, on a stove"]
    assert captions("--data", "set/Reg", "--trigger", "zq") == ["kettle"]


def test_kohyas_config_is_followed_and_what_is_not_is_named(tmp_path):
    for name in ("subject", "others", "unlisted"):
        write_pair(tmp_path / "set" / name / "0.png", None)
    lines = ["[general]", "num_repeats = 3", "shuffle_caption = true", "[[datasets]]"]
    lines += ["[[datasets.subsets]]", r"image_dir = 'C:\set\subject'", "class_tokens = 'kettle'"]
    lines += [
        "[[datasets.subsets]]",
        "image_dir = './others'",
        "class_tokens = 'pot'",
        "is_reg = true",
        "num_repeats = 1",
    ]
    (config := tmp_path / "set" / "dataset.toml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert sorted(captions("--data", "set", "--trigger", "zq")) == ["pot", *["zq, kettle"] * 3]
    said = planned("flux --data set")["said"]
    assert "are not used: shuffle_caption" in said and "no sample uses 1 .png file: unlisted/0.png" in said
    assert "name the folder that holds it" in refused("flux --data", config)
    config.write_text("\n".join(lines).replace("./others", "gone"))
    assert "the image_dir 'gone', which is not in" in refused("flux --data set")


def test_a_mask_is_no_sample_and_has_its_images_shape(tmp_path):
    for name in ("a", "b"):
        write_pair(tmp_path / "set" / f"{name}.png", name)
    write_pair(tmp_path / "set" / "a-masklabel.png", None, Image.new("L", (32, 32)))
    write_pair(tmp_path / "set" / "b_mask.png", "a picture of a mask")
    assert captions("--data", "set") == ["a", "b", "a picture of a mask"]
    assert "cannot hold the masks" in call("prepare", "flux", "--data", "set", "--out", "cache", "--dry-run").stderr
    write_pair(tmp_path / "set" / "a-masklabel.png", None, Image.new("L", (32, 64)))
    assert "lacks its image's shape" in refused("flux --data set")


def test_our_contact_sheet_and_a_pipe_are_never_read(tmp_path):
    write_pair(tmp_path / "a.png", None)
    os.mkfifo(tmp_path / "a.txt")
    assert [captions("--data", ".", "--trigger", "zq") for _ in range(2)] == [["zq"], ["zq"]]
    assert (tmp_path / "runs" / "samples.png").exists()


def test_a_picture_far_below_the_training_size_is_named(tmp_path):
    write_pair(tmp_path / "set" / "small.png", image=flag(24, 24))
    write_pair(tmp_path / "set" / "enough.png", image=flag(40, 40))
    assert (
        "1 sample under half the size that is trained at, and so blurred, such as small.png;"
        in planned("flux --data set")["said"]
    )


def test_a_caption_is_counted_with_clips_words_and_merges(tmp_path):
    """Each letter is a token here, and 75 stand between CLIP's start and end."""
    sizes = {"vae": {"latent_channels": 4}, "text_encoder": {"hidden_size": 768}}
    for name, config in (sizes | {"text_encoder_2": {"hidden_size": 1280, "projection_dim": 1280}}).items():
        write_lines(tmp_path / "encoders" / name / "config.json", [config])
    for name in ("tokenizer", "tokenizer_2"):
        write_lines(tmp_path / "encoders" / name / "vocab.json", [{"a": 0, "b</w>": 1}])
        (tmp_path / "encoders" / name / "merges.txt").write_text("#version: 0.2\n")
    write_pair(tmp_path / "set" / "a.png", "AB " * 50)
    found = planned("diffusion --model sdxl --encoders encoders --show-samples 1 --data set")["data"]
    assert (found["truncated"], found["shown"][0]["caption"]) == (1, "AB " * 37 + "A")


@pytest.mark.parametrize(
    ("kind", "grey"), [("float32", 0.5), ("float32", 128), ("int32", 32896), ("uint32", 2**31), ("uint16", 32896)]
)
def test_a_tiff_of_any_depth_is_mid_grey(tmp_path, kind, grey):
    Image.fromarray(numpy.full((8, 8), grey, kind)).save(tmp_path / "a.tiff")
    assert open_rgb(tmp_path / "a.tiff").getpixel((0, 0)) == (128, 128, 128)


def linear_profile():
    """An ICC profile of grey with a gamma of 1."""
    white = struct.pack(">3i", 63190, 65536, 54061)
    tags = (
        struct.pack(">I4s2I4s2I", 2, b"wtpt", 156, 20, b"kTRC", 176, 12) + b"XYZ \0\0\0\0" + white + b"curv" + bytes(8)
    )
    head = struct.pack(">I4xI", 128 + len(tags), 0x02100000) + b"mntrGRAYXYZ " + bytes(12) + b"acsp"
    return (head.ljust(68, b"\0") + white).ljust(128, b"\0") + tags


@pytest.mark.parametrize(
    ("profile", "expected"), [(linear_profile(), 188), (b"damaged", 128)], ids=["linear", "damaged"]
)
def test_a_colour_profile_is_followed(tmp_path, profile, expected):
    """Half of white's light is 188 in sRGB."""
    Image.new("L", (8, 8), 128).save(tmp_path / "a.png", icc_profile=profile)
    assert open_rgb(tmp_path / "a.png").getpixel((0, 0)) == pytest.approx([expected] * 3, abs=1)


def write_clip(path, frame, **settings):
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", rate=16, options={"crf": "4"})
        stream.width, stream.height, stream.pix_fmt = frame.width, frame.height, frame.format.name
        for name, value in settings.items():
            setattr(stream.codec_context, name, value)
        file.mux([*stream.encode(frame), *stream.encode()])
    return path


def test_a_clip_with_wide_pixels_is_widened(tmp_path):
    frame = av.VideoFrame.from_image(flag()).reformat(format="yuv420p")
    (found,) = first_frames(write_clip(tmp_path / "a.mp4", frame, sample_aspect_ratio=Fraction(2)), 1, 16)
    assert found.size == (128, 64)


def test_a_clip_in_hdr_has_the_colours_of_srgb(tmp_path):
    """sRGB's red at BT.2408's white of 203 nits, in PQ. Its stored numbers are those of a brown."""
    light = (numpy.array([0.6274, 0.0691, 0.0164]) * 203 / 10000) ** 0.1593
    r, g, b = ((0.8359 + 18.8516 * light) / (1 + 18.6875 * light)) ** 78.84375
    y, frame = 0.2627 * r + 0.678 * g + 0.0593 * b, av.VideoFrame(64, 64, "yuv420p10le")
    levels = 64 + 876 * y, 512 + 896 * (b - y) / 1.8814, 512 + 896 * (r - y) / 1.4746
    for plane, level in zip(frame.planes, levels, strict=True):
        plane.update(numpy.full(plane.buffer_size // 2, round(level), "<u2").tobytes())
    path = write_clip(tmp_path / "a.mp4", frame, color_trc=16, color_primaries=9, colorspace=9, color_range=1)
    assert first_frames(path, 1, 16)[0].getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=25)


def test_a_json_config_is_read_as_json_and_toml_is_named(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"trigger": "🌊", "lr": 1e-4, "fsdp": True, "seed": None}, indent="\t"))
    write_pair(tmp_path / "set" / "a.png")
    plan = planned("flux --data set --config a.json")["plan"]
    assert (plan["data"]["trigger"], plan["optimizer"]["lr"], plan["sharding"]["fsdp"]) == ("🌊", 1e-4, True)
    (tmp_path / "a.toml").write_text("lr = 1e-4")
    assert "is TOML" in refused("flux --config a.toml")
