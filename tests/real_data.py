"""Real inputs, made from the photographs that scikit-image ships."""

import json
from pathlib import Path

import av
import numpy
import skimage.data
from PIL import Image

from recipes.datasets.text.vocabulary import tokenizer_of_bytes

CAPTIONS = {
    "astronaut": "an astronaut in an orange suit",
    "chelsea": "a tabby cat with green eyes",
    "coffee": "a cup of coffee on a red saucer",
    "rocket": "a rocket on its launch pad",
}


def write_photos(folder):
    for shrink, (name, caption) in enumerate(CAPTIONS.items(), start=3):
        Image.fromarray(getattr(skimage.data, name)()).reduce(shrink).save(folder / f"{name}.png")
        (folder / f"{name}.txt").write_text(caption)
    return folder


def write_clip(path, picture, frames):
    """The picture, sliding sideways."""
    with av.open(str(path), "w") as clip:
        stream = clip.add_stream("mpeg4", rate=8)
        stream.width, stream.height = 96, 64
        for index in range(frames):
            pixels = numpy.roll(numpy.asarray(picture.resize((96, 64))), 4 * index, axis=1)
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        clip.mux(stream.encode())


def write_clips(folder, photos):
    for name, caption in CAPTIONS.items():
        write_clip(folder / f"{name}.mp4", Image.open(photos / f"{name}.png"), frames=6)
        (folder / f"{name}.txt").write_text(caption)
    return folder


def exchange(question, answer):
    return [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]


def write_conversations(folder, photos):
    """LLaVA's JSON, with images of four sizes, and one record that has none."""
    records = [
        {"image": str(photos / f"{name}.png"), "conversations": exchange("<image>\nWhat is this?", caption)}
        for name, caption in CAPTIONS.items()
    ]
    path = folder / "llava.json"
    path.write_text(json.dumps([*records, {"conversations": exchange("Say hello.", "hello")}]))
    return path


def write_text(folder):
    path = folder / "text.jsonl"
    lines = [f"This is {caption}, and that is {other}." for caption in CAPTIONS.values() for other in CAPTIONS.values()]
    path.write_text("".join(json.dumps({"text": line}) + "\n" for line in lines))
    return path


def reworded(path):
    """A copy of the text or the conversations in which every sample differs, to be held out."""
    copy = path.parents[1] / f"reworded-{path.name}"
    copy.write_text(path.read_text().replace(" is ", " was ").replace("hello", "hi"))
    return copy


def write_tokenizer(folder):
    """One token for each byte, which stands in for a gated model's."""
    folder.mkdir(exist_ok=True)
    tokenizer_of_bytes().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|end|>"}')
    return folder


def chooser(photos, clips, conversations, text):
    """A function that gives the input that suits a preset."""

    def data_for(family, model="tiny"):
        if "wan" in model:
            return clips
        return {"flux": photos, "diffusion": photos, "llm": text}.get(family, conversations)

    return data_for


def write_all(home):
    """All of them, with chats for the language models. Returns the `chooser`."""
    for name in ("photos", "clips"):
        (home / name).mkdir()
    photos = write_photos(home / "photos")
    chats = Path(__file__).parents[1] / "examples" / "chats.jsonl"
    return chooser(photos, write_clips(home / "clips", photos), write_conversations(home, photos), chats)
