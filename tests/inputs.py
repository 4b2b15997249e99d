"""Small data sets, written as people write them."""

import json
from fractions import Fraction

import av
from PIL import Image

from tests.helpers import dry_run


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def chat(question="2 + 2?", answer="4", **more):
    return {"messages": [say("user", question), say("assistant", answer)], **more}


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def flag(width=64, height=64):
    """Red on top and blue below."""
    image = Image.new("RGB", (width, height), (0, 0, 220))
    image.paste((220, 0, 0), (0, 0, width, height // 2))
    return image


def write_pair(path, caption="a flag", image=None, suffix=".txt", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or flag()).save(path, **options)
    if caption is not None:
        path.with_suffix(suffix).write_bytes(caption if isinstance(caption, bytes) else caption.encode())


def write_clock(path, times):
    """A clip with a frame at each of these times, whose grey is a hundred times that."""
    with av.open(str(path), "w") as clip:
        stream = clip.add_stream("ffv1", rate=round(len(times) / (2 * times[-1] - times[-2])))
        stream.width, stream.height, stream.pix_fmt = 64, 64, "bgr0"
        stream.codec_context.time_base = Fraction(1, 1000)
        for time in times:
            frame = av.VideoFrame.from_image(Image.new("RGB", (64, 64), (round(100 * time) % 256,) * 3))
            frame.pts, frame.time_base = round(1000 * time), Fraction(1, 1000)
            clip.mux(stream.encode(frame))
        clip.mux(stream.encode())


def write_shapes(folder):
    """Three wide images, two tall ones and a square one, each captioned with its kind."""
    for index, kind in enumerate(["wide", "tall", "wide", "square", "tall", "wide"]):
        size = {"wide": (160, 90), "tall": (90, 160), "square": (70, 70)}[kind]
        write_pair(folder / f"{index}.png", f"{kind} {index}", flag(*size).rotate(10 * index))
    return folder


def planned(line, *more):
    """The JSON of a dry run that passes, with its warnings as one text."""
    outcome = dry_run(line, *more)
    assert outcome.status == 0, outcome.stderr
    return outcome.json | {"said": "\n".join(f"{each['message']}; {each['fix']}" for each in outcome.json["warnings"])}


def refused(line, *more):
    outcome = dry_run(line, *more)
    assert outcome.status == 2
    return "\n".join(f"{each['message']}; {each['fix']}" for each in outcome.json["faults"])


# For --customize: on a job's first start, rank 1 stops before its fourth step.
STALL = """
import os, time
from lightning.pytorch.callbacks import LambdaCallback

def customize(build):
    def stall(trainer, *args):
        if (trainer.global_rank, trainer.global_step, os.getenv("SLURM_RESTART_COUNT")) == (1, 3, None):
            time.sleep(600)

    build.trainer.callbacks.append(LambdaCallback(on_train_batch_start=stall))
"""
