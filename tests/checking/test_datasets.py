import json
import shutil
import struct

import numpy
import pytest
from PIL import Image

from recipes.datasets.images import open_rgb
from recipes.datasets.media import Media
from tests.helpers import dry_run, faults, recipe_of
from tests.real_data import CAPTIONS, exchange

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252"]


def captions_in(folder, encoding=None):
    recipe = recipe_of("flux", data=folder, data_encoding="cp1252" if encoding == "cp1252" else None)
    recipe.check()
    return [(item.file.name, item.caption) for item in Media(recipe)]


def messages(family, model="tiny", **options):
    return "\n".join(fault.message for fault in faults(family, model, **options))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_captions_beside_images_as_people_save_them(tmp_path, photos, encoding):
    (tmp_path / "__MACOSX").mkdir()
    for litter in ("__MACOSX/a.png", "._a.png"):
        (tmp_path / litter).write_text("not an image")
    Image.open(photos / "coffee.png").save(tmp_path / "a.b.JPG")
    (tmp_path / "a.b.TXT").write_bytes("un café\r\n".encode(encoding))
    assert captions_in(tmp_path, encoding) == [("a.b.JPG", "un café")]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_metadata_as_people_save_it(tmp_path, photos, encoding):
    shutil.copytree(photos, tmp_path / "train")
    lines = (
        '{"File_Name": "train\\\\rocket.png", "Caption": "fusée"}\r\n\r\n{"file_name": "train/coffee.png", "text": "b"}'
    )
    (tmp_path / "metadata.jsonl").write_bytes(lines.encode(encoding))
    assert captions_in(tmp_path, encoding) == [
        ("coffee.png", "b"),
        ("rocket.png", "fusée"),
    ]


def test_all_bad_files_are_named_at_once(tmp_path, photos):
    shutil.copytree(photos, tmp_path, dirs_exist_ok=True)
    (tmp_path / "coffee.txt").unlink()
    (tmp_path / "rocket.txt").write_text(" \n")
    (tmp_path / "chelsea.png").write_bytes((photos / "chelsea.png").read_bytes()[:300])
    assert messages("flux", data=tmp_path).splitlines() == [
        "1 file cannot be read as images: chelsea.png",
        "2 images without a caption: coffee.png, rocket.png",
    ]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ('{"file_name": "gone.png", "text": "a"}', "cannot be found: gone.png"),
        ('\n{"text": "a"}', "without a file_name: metadata.jsonl line 2"),
        ('{"a": 1}\n{oops', "not valid as JSON: metadata.jsonl line 2"),
        ("[" * 100_000, "nested too deeply"),
        ("", "holds no images"),
    ],
)
def test_bad_metadata_is_named(tmp_path, content, complaint):
    (tmp_path / "metadata.jsonl").write_text(content)
    assert complaint in messages("flux", data=tmp_path)


def test_short_clips_and_the_wrong_kind_of_folder_are_refused(clips, photos, tmp_path):
    assert "4 clips shorter than --frames 13 at 16 a second: astronaut.mp4 (12)" in messages(
        "diffusion", "tiny-wan", data=clips, frames=13
    )
    assert "holds no clips" in messages("diffusion", "tiny-wan", data=photos)
    assert "does not exist" in messages("flux", data=tmp_path / "gone")


def test_local_encoders_must_fit_the_model(tmp_path, photos):
    for part, config in {"vae": {"latent_channels": 4}, "text_encoder": {"hidden_size": 768}}.items():
        (tmp_path / part).mkdir()
        (tmp_path / part / "config.json").write_text(json.dumps(config))
    assert messages("flux", "flux-dev", data=photos, encoders=tmp_path).splitlines() == [
        f"{tmp_path}/vae/config.json has latent_channels 4, and this model takes 16",
        f"--encoders has no readable {tmp_path}/text_encoder_2/config.json",
    ]


@pytest.mark.parametrize(
    ("stored", "suffix", "expected"),
    [
        (Image.new("L", (4, 4), 100), "png", (100, 100, 100)),
        (Image.new("I;16", (4, 4), 257 * 100), "png", (100, 100, 100)),
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "png", (255, 255, 255)),
        (Image.new("RGB", (4, 4), (255, 0, 0)).convert("P"), "png", (255, 0, 0)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "tif", (255, 0, 0)),
    ],
)
def test_any_mode_opens_as_rgb(tmp_path, stored, suffix, expected):
    stored.save(tmp_path / f"a.{suffix}")
    assert open_rgb(tmp_path / f"a.{suffix}").getpixel((0, 0)) == expected


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (8, 4)).save(tmp_path / "a.jpg", exif=exif)
    assert open_rgb(tmp_path / "a.jpg").size == (4, 8)


def test_all_bad_records_are_named_at_once(tmp_path):
    records = [
        {"conversations": exchange("q", "a")[:1]},
        {"image": "gone.png", "conversations": exchange("<image>", "a")},
        {"conversations": exchange("<image>", "a")},
        {"image": ["a.png", "b.png"], "conversations": exchange("<image>", "a")},
    ]
    (tmp_path / "a.json").write_text(json.dumps(records))
    assert messages("neva", data=tmp_path).splitlines() == [
        "1 record cannot be trained on: a.json record 1",
        f"1 image cannot be found in {tmp_path}: gone.png",
        "1 record with <image> and no image: a.json record 3",
        "1 record with 2 images for 1 <image> mark: a.json record 4",
    ]


def test_images_are_found_in_the_image_folder(tmp_path, photos):
    (tmp_path / "a.json").write_text(json.dumps([{"image": f"{n}.png", "input": "q", "output": "a"} for n in CAPTIONS]))
    assert "4 images cannot be found" in messages("vlm", data=tmp_path)
    assert faults("vlm", data=tmp_path, image_folder=photos) == []


def test_data_must_suit_the_towers(text, conversations):
    assert "holds plain text" in messages("neva", data=text)
    assert "no vision tower" in messages("llm", data=conversations)
    assert recipe_of("llama4", data=text).architecture.towers == ("language",)
    assert recipe_of("llama4", data=conversations).architecture.towers == ("vision", "projector", "language")


def test_bad_token_files_are_named(tmp_path):
    def write(tokens, described):
        (tmp_path / "a.bin").write_bytes(numpy.array(tokens, numpy.uint16).tobytes())
        (tmp_path / "a.idx").write_bytes(b"MMIDIDX\0\0" + struct.pack("<QBQQiq2q", 1, 8, 1, 2, described, 0, 0, 1))
        return messages("llm", data=tmp_path / "a")

    assert write([1, 2, 3], 3) == ""
    for suffix in ("bin", "idx"):
        (tmp_path / f"a.{suffix}").rename(tmp_path / f"held.{suffix}")
    for tokens, is_copy in (([7, 1, 2, 3], True), ([7, 1, 2, 4], False)):
        write(tokens, 4)
        assert ("is a copy of" in messages("llm", data=tmp_path / "a", val_data=tmp_path / "held")) == is_copy
    assert "has 4 bytes, and a.idx describes 6" in write([1, 2], 3)
    assert "tokens from 1 to 320, and the vocabulary has 320" in write([1, 320], 2)
    (tmp_path / "a.idx").write_bytes(b"MMIDIDX")
    assert "cut short" in messages("llm", data=tmp_path / "a.bin")


@pytest.mark.parametrize(
    "content",
    [
        'file_name,text\ncoffee.png,"café, ""noir""; hot"\nrocket.png,b\n',
        'File Name;Caption;\r\ncoffee.png;"café, ""noir""; hot";\r\n;;\r\nrocket.png;b;\r\n',
        'sep=\t\nMy photos\n\ntext\tfile_name\ncafé, "noir"; hot\tcoffee.png\nb\trocket.png',
    ],
)
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_table_as_spreadsheets_save_it(tmp_path, photos, content, encoding):
    shutil.copytree(photos, tmp_path, dirs_exist_ok=True)
    (tmp_path / "Metadata.CSV").write_bytes(content.encode(encoding))
    assert captions_in(tmp_path, encoding) == [("coffee.png", 'café, "noir"; hot'), ("rocket.png", "b")]
    said = dry_run("flux --data-encoding cp1252 --data", tmp_path).stderr
    assert ("cp1252 would garble" if encoding == "utf-8" else "leaves out 2 files: astronaut.png, chelsea.png") in said


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("file_name,text\na.png,a cat, asleep", "line 2: more cells than the header's 2"),
        ('file_name,text\na.png,"a cat\nb.png,a dog', "line 2: a quote is never closed"),
        ("a.png,a cat", "no header with file_name"),
        ("file_name,text,Text\n", "two columns are called text"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(tmp_path, content, complaint):
    (tmp_path / "metadata.csv").write_text(content)
    assert complaint in messages("flux", data=tmp_path)


def test_missing_pixels_are_found_before_launch_unless_the_check_is_off(tmp_path, photos):
    shutil.copytree(photos, tmp_path, dirs_exist_ok=True)
    Image.open(photos / "rocket.png").save(tmp_path / "rocket.jpg")
    (tmp_path / "rocket.jpg").write_bytes((tmp_path / "rocket.jpg").read_bytes()[:-200])
    assert messages("flux", data=tmp_path) == "1 file cannot be read as images: rocket.jpg"
    assert faults("flux", data=tmp_path, data_check=False) == []


def test_skipping_is_counted_and_cannot_leave_nothing(tmp_path):
    records = [{"conversations": exchange("q", "a")}, {"conversations": []}]
    (tmp_path / "a.json").write_text(json.dumps(records))
    assert "skipping 1 of 2 samples; 1 record cannot" in dry_run("llm --skip-bad --data", tmp_path).stderr
    (tmp_path / "a.json").write_text(json.dumps(records[1:]))
    assert "cannot be trained on" in messages("llm", data=tmp_path, skip_bad=True)


@pytest.mark.parametrize(
    ("line", "nearest"),
    [
        ("diffusion --model wan-14b --per-device-batch-size 0.3", "0.25 or 0.5"),
        ("diffusion --model wan-14b --per-device-batch-size 0.125", "0.25"),  # 32,760 patches are not 16 equal parts
        ("diffusion --model sdxl --per-device-batch-size 0.25", "1"),
        ("flux --model flux-dev --tp 2 --per-device-batch-size 1.2", "1 or 1.5"),
    ],
)
def test_a_batch_for_each_device_is_refused_with_the_nearest_that_work(line, nearest):
    (fix,) = (fault["fix"] for fault in dry_run(line).json["faults"] if fault["rule"] == "per-device-batch")
    assert fix == f"--per-device-batch-size {nearest}"


@pytest.mark.parametrize(("stored", "listed"), [("caf\xe9", "cafe\u0301"), ("cafe\u0301", "caf\xe9")])
def test_a_name_is_found_however_its_accents_are_composed(tmp_path, photos, stored, listed):
    shutil.copy(photos / "coffee.png", tmp_path / f"{stored}.png")
    (tmp_path / "metadata.jsonl").write_text(json.dumps({"file_name": f"{listed}.png", "text": "a"}))
    assert captions_in(tmp_path) == [(f"{stored}.png", "a")]
