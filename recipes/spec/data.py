"""The options of each kind of training input."""

import codecs
import os
import re
from dataclasses import dataclass
from math import lcm
from pathlib import Path
from typing import NamedTuple

from recipes.files.paths import absolute
from recipes.spec.faults import refusal, shown
from recipes.spec.options import option

OF_THE_NOISE = ("objective", "zero_snr", "flow_shift", "timesteps", "guidance")
FIXED_LENGTH = ("pad_to_length", "cuda_graphs", "tp_comm_overlap")  # the options that need one length of sequence
WEIGHT = r"=([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)"
ROUND = 100_000  # the shares of sources are rounded to this many parts
MOST_CHARACTERS = 4096  # that an option may have


class Source(NamedTuple):
    path: str
    draws: int = 1  # its samples in each round of the mixture


@dataclass(frozen=True)
class Lengths:
    """What the check measured of a language model's sequences, in tokens. None where they fill --seq-length."""

    longest: int | None = None
    mean: int | None = None
    most_image_tokens: int | None = None  # in one sequence


def has_weight(text: str) -> bool:
    return re.search(f".{WEIGHT}$", text) is not None


def weighted(text: str) -> list[tuple[str, str]]:
    """The paths and weights of `a=3,b=1`. None at all for one path, even if it looks so."""
    *items, rest = re.split(f"{WEIGHT}(?:, *|$)", text)
    is_mixture = len(items) > 2 and not rest and all(items) and not os.path.exists(os.path.expanduser(text))
    return list(zip(items[::2], items[1::2], strict=True)) if is_mixture else []


def _draws(weights: list[str]) -> list[int]:
    """The shares as small whole numbers: exact if a round allows, and else rounded."""
    from fractions import Fraction

    values = list(map(float, weights))
    if not all(1e-30 < value < 1e30 and value >= sum(values) / ROUND for value in values):
        message = f"--data has the weights {', '.join(weights)}, and each must be at least 1/{ROUND:,} of their sum"
        raise refusal("value", message, "raise the weight, or leave that source out")
    exact = [Fraction(str(value)) for value in values]
    shares = [each / sum(exact) for each in exact]
    parts = min(lcm(*(share.denominator for share in shares)), ROUND)
    return [round(share * parts) for share in shares]


def _whole(path: str) -> str:
    """The path from the root, since workers may start in another folder. It may be a Megatron prefix."""
    found = any(os.path.exists(os.path.expanduser(path + suffix)) for suffix in ("", ".bin"))
    return str(absolute(path)) if found else path


def _whole_paths(text: str) -> str:
    if not (pairs := weighted(text)):
        return _whole(text)
    _draws([weight for _, weight in pairs])
    paths = [_whole(path) for path, _ in pairs]
    if twice := [path for path in paths if paths.count(path) > 1]:
        raise refusal("value", f"--data names {twice[0]} twice", "name it once, with the sum of its weights")
    joined = ",".join(f"{path}={weight}" for path, (_, weight) in zip(paths, pairs, strict=True))
    if len(joined) > MOST_CHARACTERS:
        message = f"the whole paths of --data have {len(joined):,} characters, and the limit is {MOST_CHARACTERS:,}"
        raise refusal("value", message, "name them through a shorter link")
    return joined


def _encoding(name: str) -> str:
    try:
        "".encode(name)  # which, unlike `lookup`, refuses codecs that are not for text
        return codecs.lookup(name).name
    except (LookupError, ValueError):
        message = f"--data-encoding takes the name of an encoding, not {shown(name)}"
        raise refusal("value", message, "give one such as cp1252, cp1251, gbk or shift_jis") from None


@dataclass(frozen=True)
class Data:
    """What a family trains on. Each kind of input extends this with its own options."""

    path: str | None = option(
        None,
        "training data: a path, a Hugging Face id, or several with weights, as a=3,b=1; synthetic without it",
        name="data",
        path=True,
        normalize=_whole_paths,
        affects="course",
    )
    val_data: str | None = option(
        None, "held-out data, whose loss is measured as the run goes", path=True, normalize=_whole, affects="nothing"
    )
    val_fraction: float | None = option(None, "hold out this share of --data instead", least=0.000001, most=0.9)
    skip_bad: bool = option(
        False, "leave out and count the samples that are corrupt or incomplete, instead of refusing"
    )
    data_check: bool = option(
        True, "read every sample before launch; without it, a bad one stops the run when it is due", affects="nothing"
    )
    loader_processes: int | None = option(
        None,
        "processes that load each rank's batches; 4 on GPUs and none on CPU ranks when unset",
        least=0,
        most=256,
        affects="nothing",
    )
    data_encoding: str | None = option(
        None,
        "the encoding of text in --data that has no byte order mark; UTF-8 when unset",
        normalize=_encoding,
        affects="nothing",
    )

    @property
    def is_validated(self) -> bool:
        return bool(self.val_data or self.val_fraction)

    @property
    def sources(self) -> list[Source]:
        if not (pairs := weighted(self.path or "")):
            return [Source(self.path)] if self.path else []
        paths, weights = zip(*pairs, strict=True)
        return list(map(Source, paths, _draws(list(weights))))

    @property
    def location(self) -> Path:
        """The path, for code that runs only on one source of real data."""
        assert self.path is not None
        return Path(self.path)

    @property
    def suits_any_size(self) -> bool:
        """Whether a model's twin can train on it too."""
        return True

    @property
    def rows_per_sample(self) -> int:
        return 1

    @property
    def varies_in_size(self) -> bool:
        """Whether one micro batch may have another shape than the next."""
        return False


@dataclass(frozen=True)
class Captioned(Data):
    height: int = option(1024, "height in pixels; images are scaled and cropped to it", most=16384, full_size=True)
    width: int = option(1024, "width in pixels", most=16384, full_size=True)
    text_length: int = option(512, "tokens that a caption is padded or cut to", least=2, most=8192, full_size=True)
    encoders: str | None = option(
        None,
        "Hugging Face id or local folder of the diffusers pipeline whose VAE and text encoders encode --data",
        path=True,
        full_size=True,
    )
    encoded: bool = option(False, "train on the latents and embeddings in --data; follows what it holds when unset")
    encode_once: bool = option(
        False,
        "encode all samples before training, and free the encoders; on where that saves work or memory",
        affects="method",
    )
    quantize_encoders: bool = option(False, "store the text encoders in the format of --quantize too")
    train_text_encoder: bool = option(
        False, "under LoRA, adapt the text encoders too", offered=True, affects="model", inherited="with an adapter"
    )
    buckets: bool = option(
        False, "crop each sample to the nearest of several shapes and lengths, up to --height x --width x --frames"
    )
    control_data: tuple[str, ...] = option(
        (),
        "a folder of images to edit, each named as its result in --data; give it again for more",
        path=True,
        placeholder="FOLDER",
        offered=True,
        affects="course",
    )
    references: int = option(
        0,
        "the images that each sample starts from; follows the data for edits, and is the first frame for clips",
        least=0,
        most=10,
        offered=True,
        inherited="always",
    )
    trigger: str | None = option(None, "words that replace [trigger] in a caption, or else start it")
    caption_dropout: float = option(0.0, "the share of samples that are trained on with no caption", least=0, most=1)
    objective: str = option(
        "noise",
        "what the model predicts; follows the scheduler of --init-from",
        choices=("noise", "v"),
        synonyms={"epsilon": "noise", "v_prediction": "v"},
        offered=True,
        inherited="always",
    )
    zero_snr: bool = option(
        False,
        "leave no signal at the last timestep; follows the scheduler of --init-from",
        offered=True,
        inherited="always",
    )
    flow_shift: float = option(
        1.0,
        "above 1, moves the timesteps towards noise; follows the scheduler of --init-from",
        least=0.01,
        most=100,
        offered=True,
        inherited="always",
    )
    timesteps: str = option(
        "logit-normal",
        "how the timesteps of flow matching are drawn",
        choices=("logit-normal", "uniform"),
        offered=True,
    )
    guidance: float = option(
        3.5,
        "the guidance that a distilled model is told in training; 1 in fine-tuning",
        least=0,
        most=100,
        offered=True,
        inherited="unless given",
    )

    @property
    def suits_any_size(self) -> bool:
        return not self.encoded

    @property
    def varies_in_size(self) -> bool:
        return self.buckets

    @property
    def frame_count(self) -> int:
        return 1


@dataclass(frozen=True)
class CaptionedClips(Captioned):
    frames: int = option(1, "frames from the start of each clip; 1 trains on images", most=4096, full_size=True)

    @property
    def frame_count(self) -> int:
        return self.frames


@dataclass(frozen=True)
class Text(Data):
    seq_length: int = option(8192, "tokens in a sample, with its image", least=2, most=2**22, full_size=True)
    tokenizer: str | None = option(
        None, "Hugging Face id or local folder of the tokenizer for --data", path=True, full_size=True
    )
    added_tokens: int = option(
        0,
        "rows to add to the embeddings; follows the tokenizer",
        least=0,
        most=2**20,
        full_size=True,
        inherited="always",
    )
    hf_tokenizer: bool = option(
        False, "load the tokenizer for synthetic batches too", full_size=True, aliases=("--use_hf_tokenizer",)
    )
    pack: bool | None = option(
        None, "fill each sequence with several samples, or else pad to the batch's longest, as chats are when unset"
    )
    objective: str = option(
        "next-token",
        "dpo trains on pairs of a chosen and a rejected answer; follows --data",
        choices=("next-token", "dpo"),
        inherited="always",
    )
    dpo_beta: float = option(0.1, "the higher, the nearer DPO keeps the model to its start", least=1e-6, most=100)
    pad_to_length: bool = option(False, "pad every chat to --seq-length", inherited="always")
    start_token: bool = option(
        True,
        "begin plain text, and chats about images, with the token that the tokenizer puts before a text",
        inherited="always",
    )
    chat_template: str | None = option(None, "a Jinja file to mark chats up with, in place of the model's", path=True)
    family_markup: bool = option(
        False, "mark chats up in the family's own way, even if the model has a template", inherited="always"
    )

    @property
    def varies_in_size(self) -> bool:
        return self.pack is False

    @property
    def rows_per_sample(self) -> int:
        return 2 if self.objective == "dpo" else 1


@dataclass(frozen=True)
class Conversations(Text):
    image_folder: str | None = option(
        None, "where the images of --data are; beside it, or in images/ there, when unset", path=True
    )


@dataclass(frozen=True)
class TextOrConversations(Conversations):
    text_only: bool = option(False, "build no vision tower; follows --data when that is plain text or tokens")
    max_tiles: int = option(
        16,
        "a large image is cut into up to this many tiles, and also seen whole",
        most=64,
        full_size=True,
        inherited="always",
    )


@dataclass(frozen=True)
class SizedImages(Conversations):
    max_image_tokens: int = option(
        1280, "larger images are scaled down to this many tokens of 28 x 28 pixels", least=4, most=2**16, full_size=True
    )
