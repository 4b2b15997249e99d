"""The dimensions that language and vision-language models have in common."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import isqrt, lcm, prod
from typing import Any, ClassVar, NamedTuple, Self

from recipes.spec.architecture import Adapted, Architecture, Weights, indivisible
from recipes.spec.data import Text
from recipes.spec.features.kernels import FP8_BLOCK, HIDDEN, gathers_fp8_blocks
from recipes.spec.features.parallelism import Parallelism
from recipes.spec.plan import Plan
from recipes.spec.work import Work

PATCH = 14  # pixels on a side, in every vision tower
ROUND_LENGTH = 16  # matrix products are fastest with multiples of it
LEAST_TEXT_TOKENS = 64  # room for the chat markup, a short question and an answer
# A decoder's keys whose values are free. The rotary settings are taken over as they are.
FREE_KEYS = frozenset({"rope_theta", "rope_scaling", "max_position_embeddings", "initializer_range", "use_cache"})


def held_tokens(work: Work, tokens: float, decoder: bool = True) -> float:
    """The tokens that a rank holds between its split layers. Only a decoder runs sequence parallelism."""
    return tokens / work.layout.tp if decoder and work.layout.sequence_parallel else tokens


def kept_input(work: Work, whole: float, held: float) -> float:
    """The values that a layer after a norm keeps. Under sequence parallelism, an adapter keeps all that it gathers."""
    return whole if work.lora_rank and held < whole else work.cheap(held)


def count_parts(work: Work, values: float) -> None:
    """A block whose tokens travel to other ranks' experts is compiled in parts. Its attention keeps its input."""
    if work.frugal and work.layout.ep * work.layout.etp > 1:
        work.keep(values)


@dataclass(frozen=True)
class Stack:
    """A run of Megatron's transformer layers. The defaults are those of a modern decoder."""

    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_groups: int
    gated: bool = True
    bias: bool = False
    qkv_bias: bool = False
    layer_norm: bool = False  # or else RMS norm, which has no bias
    head_dim: int | None = None  # where the heads do not share the hidden size between them

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden // self.heads

    @property
    def queries(self) -> int:
        """The size of all heads together."""
        return self.heads * self.head_size

    @property
    def norm(self) -> int:
        return 2 * self.hidden if self.layer_norm else self.hidden

    @property
    def up(self) -> int:
        """Outputs of the MLP's first layer, with its gate's."""
        return 2 * self.ffn if self.gated else self.ffn

    def block(self, name: str, tower: str, **details: Any) -> Weights:
        h, qkv = self.hidden, self.queries + 2 * self.kv_groups * self.head_size
        up, biases = self.up, qkv + self.up if self.bias else qkv if self.qkv_bias else 0
        counts: dict[str, Any] = {
            "whole": 2 * self.norm + (2 * h if self.bias else 0),
            "split": h * (qkv + self.queries + up + self.ffn) + biases,
            "adapted": Adapted((h + qkv) + (self.queries + h), (h + up) + (self.ffn + h) if self.ffn else 0),
            "separate": Adapted(2 * h, h if self.gated and self.ffn else 0),
            "blocks": self.layers,
        }
        return Weights(name, tower, **counts | details)

    def normalize(self, work: Work, tokens: float) -> None:
        (work.keep if self.layer_norm else work.rms_norm)(tokens * self.hidden)

    def normalize_heads(self, work: Work, tokens: float) -> None:
        """Count the norms of queries and keys. Fused, they keep their inputs."""
        inputs = tokens * (self.queries + self.kv_groups * self.head_size) / work.layout.tp
        # Uncompiled, the keys are a view that holds all three projections.
        work.keep(inputs * (2 if work.fused and not work.compiled else 1), fp32=not work.fused)

    def attend(self, work: Work, tokens: float, keys: float, decoder: bool = False, rotary: bool = True) -> None:
        """Count a block's attention. A decoder's is causal, and its `tokens` are one context parallel rank's."""
        tp, h, part = work.layout.tp, self.hidden, self.queries / work.layout.tp
        outer, kv = held_tokens(work, tokens, decoder), self.kv_groups * self.head_size / tp
        work.stream, work.keys = outer * h, 2 * keys * kv if decoder else 0
        self.normalize(work, outer)
        adapters = 3 if "attention" in work.separate else 1
        work.linear(tokens, h, part + 2 * kv, keeps=kept_input(work, tokens * h, outer * h), adapters=adapters)
        work.attention(tokens, keys, part, causal=decoder)
        work.keep(tokens * 2 * (part + kv))  # queries, keys, values and the output
        if rotary and not work.compiled:
            work.keep(tokens * 4 * self.head_size)
        # The values are a view, which holds on to the unrotated queries and keys. Grouped ones are copied out of it.
        unrotated, grouped = tokens * (part + kv) if rotary and not work.compiled else 0, self.kv_groups < self.heads
        if not grouped:
            work.keep(unrotated)
        with work.inside("core_attn", inputs=unrotated if grouped else 0):
            if decoder and work.layout.cp > 1 and work.gathers_keys:
                work.keep(2 * (keys - tokens) * kv + tokens * part)  # all ranks' keys and values; the output in parts
        work.linear(tokens, part, h, keeps=0)

    def mlp(self, work: Work, tokens: float, copies: int, decoder: bool = False) -> None:
        """Count a block's MLP. Uncompiled, its activation function keeps `copies` tensors of its hidden size."""
        outer, ffn = held_tokens(work, tokens, decoder), self.ffn / work.layout.tp
        with work.inside("mlp", inputs=outer * self.hidden):
            self.normalize(work, outer)
            keeps, adapters = (
                kept_input(work, tokens * self.hidden, outer * self.hidden),
                2 if "mlp" in work.separate else 1,
            )
            work.linear(tokens, self.hidden, self.up / work.layout.tp, keeps=keeps, adapters=adapters)
            work.keep(tokens * (self.up / work.layout.tp if work.compiled else ffn * copies))
            work.linear(tokens, ffn, self.hidden, keeps=work.cheap(tokens * ffn))

    def published(self, **more: Any) -> dict[str, Any]:
        """Its dimensions under the names that transformers gives them."""
        sizes = {"num_hidden_layers": self.layers, "hidden_size": self.hidden, "intermediate_size": self.ffn}
        return sizes | {"num_attention_heads": self.heads} | more

    def following(self, config: Mapping[str, Any]) -> "Stack":
        """The inverse of `published`."""
        hidden, heads, size = config["hidden_size"], config["num_attention_heads"], config.get("head_dim")
        sizes = {"layers": config["num_hidden_layers"], "hidden": hidden, "ffn": config["intermediate_size"]}
        sizes |= {"heads": heads, "kv_groups": config.get("num_key_value_heads") or heads}
        return replace(self, **sizes, head_dim=size if size and size * heads != hidden else None)

    def flaws(self, name: str, head_multiple: int, **fixed: object) -> Iterator[str]:
        """`fixed` are the fields that the adapter builds in one way only, with their values."""
        yield from indivisible(f"{name}.heads", self.heads, f"{name}.kv_groups", self.kv_groups)
        if not self.head_dim:
            yield from indivisible(f"{name}.hidden", self.hidden, f"{name}.heads", self.heads)
        yield from indivisible(f"the head size of {name},", self.head_size, "for its positions", head_multiple)
        for part, value in fixed.items():
            if getattr(self, part) != value:
                yield f"{name}.{part} can only be {value} in this architecture"

    def vision_flaws(self, head_multiple: int, gated: bool) -> Iterator[str]:
        kind = {"gated": gated, "layer_norm": not gated, "bias": True, "qkv_bias": False}
        return self.flaws("vision", head_multiple, **kind, kv_groups=self.heads, head_dim=None)

    def split_dimensions(self, tower: str) -> dict[str, int]:
        sizes = {"attention heads": self.heads, "key-value groups": self.kv_groups, "MLP units": self.ffn}
        return {f"{tower} {name}": size for name, size in sizes.items()}


@dataclass(frozen=True)
class Chat:
    """How a family marks up an image, and a conversation if its tokenizer has no template."""

    start: str
    header: str  # with a {role} field
    end_of_turn: str
    image: tuple[str, ...] = ()  # special tokens that frame an image
    more: tuple[str, ...] = ()  # others that a twin's tokenizer has


class Grid(NamedTuple):
    """The tokens of an image, or of each of its slices: those of a clip in time, or an image's tiles."""

    rows: int
    columns: int
    slices: int = 1
    seconds: int = 0  # from one slice to the next
    tiles: tuple[int, int] = (1, 1)  # rows and columns of them

    @property
    def tokens(self) -> int:
        return self.slices * self.rows * self.columns


@dataclass(frozen=True)
class Language(Architecture):
    """A decoder, and perhaps a vision tower whose output stands in for some of its tokens."""

    text: Stack
    vocabulary: int
    vision: Stack | None = None
    tied: bool = field(default=False, kw_only=True)  # whether the token embeddings are the output layer's weights too
    norm_eps: float = field(default=1e-5, kw_only=True)  # of the decoder

    chat: ClassVar[Chat]
    size_fields: ClassVar = {"num_layers": "text.layers", "hidden_size": "text.hidden"}
    adaptable: ClassVar = {
        "attention": ("[qkv]_proj|qkv", "o_proj|out_proj|attn.proj"),
        "mlp": ("(mlp|feed_forward).(gate_proj|up_proj|fc1)", "(mlp|feed_forward).(down_proj|fc2)"),
    }
    frugal_towers: ClassVar = ("language",)
    init_std: ClassVar[float] = 0.02
    mlp_copies: ClassVar[int] = 2  # what Megatron's fused SwiGLU keeps
    frames_in_a_slice: ClassVar[int] = 0  # of a clip; none if it takes no clips
    coordinates: ClassVar[str | None] = None  # a pattern of the answers that point at an image's pixels

    def for_data(self, data: Any) -> Self:
        return replace(self, vocabulary=self.vocabulary + data.added_tokens)

    def vision_weights(self, vision: Stack) -> Iterator[Weights]:
        """The parameters of the towers "vision" and "projector"."""
        raise NotImplementedError

    def count_vision_work(self, vision: Stack, data: Any, work: Mapping[str, Work]) -> None:
        raise NotImplementedError

    def tower_of(self, layer: str) -> str:
        if re.search(r"projector\.|merger\.mlp\.", layer):
            return "projector"
        return "vision" if re.search(r"\b(vision_model|vision_tower|visual)\.", layer) else "language"

    def fp8_sides(self, data: Any, layout: Parallelism) -> dict[str, int]:
        text, experts = self.text, self.expert_dimensions()
        split = {"heads": text.queries, "keys and values": 2 * text.kv_groups * text.head_size, "MLP": text.ffn}
        sides = {f"a rank's part of the {name}": size // layout.tp for name, size in split.items()}
        if experts:  # the shared one is split as an MLP is
            sides |= {"a rank's part of an expert": experts[1] // max(layout.etp, layout.tp)}
        return {HIDDEN: text.hidden, **sides}

    def most_image_tokens(self, data: Any) -> int:
        raise NotImplementedError

    def image_grid(self, data: Any, height: int, width: int) -> Grid:
        side = isqrt(self.most_image_tokens(data))
        return Grid(side, side)

    def image_markup(self, grid: Grid) -> list[str | int]:
        """What stands for an image among the tokens: special tokens, and counts of placeholders."""
        opening, _, closing = self.chat.image or ("", "", "")
        return [opening, grid.tokens, closing]

    def clip_grid(self, data: Any, height: int, width: int, seconds: float) -> Grid:
        raise NotImplementedError

    def published_decoder(self, **more: Any) -> dict[str, Any]:
        heads = {"num_key_value_heads": self.text.kv_groups, "hidden_act": "silu", "rms_norm_eps": self.norm_eps}
        return self.text.published(**heads, vocab_size=self.vocabulary, tie_word_embeddings=self.tied) | more

    def following_decoder(self, config: Mapping[str, Any]) -> Self:
        """The inverse of `published_decoder`."""
        settings = {"tied": config.get("tie_word_embeddings", False), "norm_eps": config["rms_norm_eps"]}
        return replace(self, text=self.text.following(config), vocabulary=config["vocab_size"], **settings)

    def flaws(self) -> Iterator[str]:
        return self.text.flaws("text", 2)

    @property
    def ruled_out(self) -> Mapping[str, str]:
        copies = {"pp": "its embeddings are tied, and the first and last stage would each keep a copy"}
        return {**self.unsupported, **copies} if self.tied else self.unsupported

    def language_blocks(self) -> Iterator[Weights]:
        yield self.text.block("language blocks", "language", stage="spread")

    def weights(self) -> tuple[Weights, ...]:
        table = self.vocabulary * self.text.hidden
        # FSDP cannot tell when the embeddings' backward pass has ended, so no block's may follow it.
        is_table = not (self.tied or self.vision)
        return (
            *(self.vision_weights(self.vision) if self.vision else ()),
            Weights("token embeddings", "language", split=table, is_table=is_table),
            *self.language_blocks(),
            Weights(
                "output",
                "language",
                whole=self.text.norm,
                split=0 if self.tied else table,
                stage="last",
                is_table=is_table,
            ),
        )

    def count_block_work(self, work: Mapping[str, Work], tokens: float, keys: int) -> None:
        self.text.attend(work["language blocks"], tokens, keys, decoder=True)
        self.text.mlp(work["language blocks"], tokens, self.mlp_copies, decoder=True)

    def count_work(self, data: Any, work: Mapping[str, Work]) -> None:
        if self.vision:
            self.count_vision_work(self.vision, data, work)
        output = work["output"]
        tokens, words = data.seq_length / output.layout.cp, self.vocabulary / output.layout.tp
        self.count_block_work(work, tokens, data.seq_length)
        self.text.normalize(output, held_tokens(output, tokens))
        output.linear(tokens, self.text.hidden, words, keeps=0)
        output.keep(tokens * self.text.hidden)  # the loss keeps its input, or else that input's gradient
        output.logits = tokens, words

    def split_dimensions(self) -> dict[str, int]:
        vision = self.vision.split_dimensions("vision") if self.vision else {}
        return self.text.split_dimensions("language") | vision | {"tokens in the vocabulary": self.vocabulary}


def two_layers(work: Work, tokens: float, inputs: int, hidden: int, outputs: int) -> None:
    """Count an MLP outside the blocks, which is split among tensor parallel ranks."""
    work.linear(tokens, inputs, hidden / work.layout.tp)
    work.keep(tokens * hidden / work.layout.tp)
    work.linear(tokens, hidden / work.layout.tp, outputs)


LanguagePlan = Plan[Language, Text]


def length_factors(plan: LanguagePlan) -> dict[str, int]:
    """What the length of a sequence must be a multiple of, multiplied, by name."""
    layout = plan.parallelism
    factors = {"2 x --cp": 2 * layout.cp} if layout.cp > 1 else {}
    factors |= {"FP8's blocks": FP8_BLOCK if gathers_fp8_blocks(plan) else 32} if plan.fp8_library == "te" else {}
    return factors | ({"--tp, under sequence parallelism": layout.tp} if layout.sequence_parallel else {})


def padded_length(plan: LanguagePlan, longest: int) -> int:
    """The length of a micro batch whose longest sequence has this many tokens."""
    step = lcm(ROUND_LENGTH, prod(length_factors(plan).values()))
    rounded = -(-longest // step) * step if plan.data.varies_in_size else plan.data.seq_length
    return max(min(rounded, plan.data.seq_length), longest)


LANGUAGE_DEFAULTS = {
    "global_batch_size": 128,
    "lr": 3e-4,
    "weight_decay": 0.1,
    "overlap_param_gather": True,
}
