"""The dimensions that language and vision-language models have in common."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from recipes.spec.architecture import Architecture, Weights
from recipes.spec.data import Text
from recipes.spec.plan import Plan
from recipes.spec.work import Work

PATCH = 14  # pixels on a side, in every vision tower


def held_tokens(work: Work, tokens: float, decoder: bool = True) -> float:
    """The tokens that a rank holds between its split layers. Only a decoder runs sequence parallelism."""
    return tokens / work.layout.tp if decoder and work.layout.sequence_parallel else tokens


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

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads

    @property
    def norm(self) -> int:
        return 2 * self.hidden if self.layer_norm else self.hidden

    @property
    def up(self) -> int:
        """Outputs of the MLP's first layer, with its gate's."""
        return 2 * self.ffn if self.gated else self.ffn

    def block(self, name: str, tower: str, **details: Any) -> Weights:
        h, qkv = self.hidden, self.hidden + 2 * self.kv_groups * self.head_size
        up, biases = self.up, qkv + self.up if self.bias else qkv if self.qkv_bias else 0
        counts: dict[str, Any] = {
            "whole": 2 * self.norm + (2 * h if self.bias else 0),
            "split": h * (qkv + h + up + self.ffn) + biases,
            "adapted": (h + qkv) + (h + h) + ((h + up) + (self.ffn + h) if self.ffn else 0),
            "blocks": self.layers,
        }
        return Weights(name, tower, **counts | details)

    def normalize(self, work: Work, tokens: float) -> None:
        (work.keep if self.layer_norm else work.rms_norm)(tokens * self.hidden)

    def attend(self, work: Work, tokens: float, keys: float, decoder: bool = False, rotary: bool = True) -> None:
        """Count a block's attention. A decoder's is causal, and its `tokens` are one context parallel rank's."""
        tp, h = work.layout.tp, self.hidden
        outer, kv = held_tokens(work, tokens, decoder), self.kv_groups * self.head_size / tp
        work.stream, work.keys = outer * h, 2 * keys * kv if decoder else 0
        self.normalize(work, outer)
        work.linear(tokens, h, h / tp + 2 * kv, keeps=outer * h)
        work.attention(tokens, keys, h / tp, causal=decoder)
        work.keep(tokens * 2 * (h / tp + kv))  # queries, keys, values and the output
        if rotary and not work.fused:
            work.keep(tokens * 4 * self.head_size)
        # The values are a view, which holds on to the unrotated queries and keys. Grouped ones are copied out of it.
        unrotated, grouped = tokens * (h / tp + kv) if rotary else 0, self.kv_groups < self.heads
        if not grouped:
            work.keep(unrotated)
        with work.inside("core_attn", inputs=unrotated if grouped else 0):
            if decoder and work.layout.cp > 1 and not work.fused:
                work.keep(2 * (keys - tokens) * kv + tokens * h / tp)  # all ranks' keys and values; the output reversed
        work.linear(tokens, h / tp, h, keeps=0)

    def mlp(self, work: Work, tokens: float, copies: int, decoder: bool = False) -> None:
        """Count a block's MLP, whose activation function keeps `copies` tensors of its hidden size."""
        outer, ffn = held_tokens(work, tokens, decoder), self.ffn / work.layout.tp
        with work.inside("mlp", inputs=outer * self.hidden):
            self.normalize(work, outer)
            work.linear(tokens, self.hidden, self.up / work.layout.tp, keeps=outer * self.hidden)
            work.keep(tokens * ffn * copies)
            work.linear(tokens, ffn, self.hidden)

    def published(self, **more: Any) -> dict[str, Any]:
        """Its dimensions under the names that transformers gives them."""
        sizes = {"num_hidden_layers": self.layers, "hidden_size": self.hidden, "intermediate_size": self.ffn}
        return sizes | {"num_attention_heads": self.heads} | more

    def split_dimensions(self, tower: str) -> dict[str, int]:
        sizes = {"attention heads": self.heads, "key-value groups": self.kv_groups, "MLP units": self.ffn}
        return {f"{tower} {name}": size for name, size in sizes.items()}


@dataclass(frozen=True)
class Chat:
    """How a family's tokenizer marks up a conversation."""

    start: str
    header: str  # with a {role} field
    end_of_turn: str
    image: tuple[str, ...] = ()  # special tokens that frame an image


@dataclass(frozen=True)
class Language(Architecture):
    """A decoder, and perhaps a vision tower whose output stands in for some of its tokens."""

    text: Stack
    vocabulary: int
    vision: Stack | None = None

    chat: ClassVar[Chat]
    tied: ClassVar[bool] = False  # whether the token embeddings are the output layer's weights too
    init_std: ClassVar[float] = 0.02
    mlp_copies: ClassVar[int] = 2  # what Megatron's fused SwiGLU keeps

    def vision_weights(self, vision: Stack) -> Iterator[Weights]:
        """The parameters of the towers "vision" and "projector"."""
        raise NotImplementedError

    def count_vision_work(self, vision: Stack, data: Any, work: Mapping[str, Work]) -> None:
        raise NotImplementedError

    def most_image_tokens(self, data: Any) -> int:
        raise NotImplementedError

    def published_decoder(self, **more: Any) -> dict[str, Any]:
        heads = {"num_key_value_heads": self.text.kv_groups, "hidden_act": "silu"}
        return self.text.published(**heads, vocab_size=self.vocabulary, tie_word_embeddings=self.tied) | more

    def language_blocks(self) -> Iterator[Weights]:
        yield self.text.block("language blocks", "language", stage="spread")

    def weights(self) -> tuple[Weights, ...]:
        table = self.vocabulary * self.text.hidden
        return (
            *(self.vision_weights(self.vision) if self.vision else ()),
            Weights("token embeddings", "language", split=table),
            *self.language_blocks(),
            Weights("output", "language", whole=self.text.norm, split=0 if self.tied else table, stage="last"),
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
