"""Any causal language model of transformers, trained in the library's own class.

No model is named here. What the checks know of one comes from a trace of it, which `facts.py` makes.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from recipes.models.transformer import Chat
from recipes.spec.architecture import Adapted, Architecture, Part, Published, Weights
from recipes.spec.data import Text
from recipes.spec.work import Work

BF16 = 2  # bytes
NOT_SPLIT = "transformers' own classes are sharded by FSDP alone"


def is_within(name: str, prefixes: tuple[str, ...]) -> bool:
    return any(name == prefix or name.startswith(f"{prefix}.") for prefix in prefixes)


@dataclass(frozen=True)
class Product:
    """A block's multiplication by one of its weights."""

    name: str  # of the layer, within the block
    inputs: int
    outputs: int
    uses: float  # for each token. Experts have as many as a token is sent to.
    target: str  # its word in --lora-targets; empty if it takes no adapter


@dataclass(frozen=True)
class Kept:
    """The bytes that a part of a block keeps for the backward pass in bf16, for each token and each pair of tokens."""

    module: str  # its word in --recompute-modules; empty for the rest
    eager: tuple[float, float]
    compiled: tuple[float, float]


@dataclass(frozen=True)
class Blocks:
    """The blocks of one kind."""

    name: str  # of their class
    count: int
    parameters: int  # of each
    attention: float = 0  # the width of all its heads
    products: tuple[Product, ...] = ()
    kept: tuple[Kept, ...] = ()

    @property
    def adapted(self) -> Adapted:
        sizes = [(each.target, each.inputs + each.outputs) for each in self.products]
        return Adapted(*(sum(size for target, size in sizes if target == name) for name in ("attention", "mlp")))

    def weights(self, tower: str) -> Weights:
        return Weights(self.name, tower, whole=self.parameters, blocks=self.count, adapted=self.adapted)

    def count_work(self, work: Work, tokens: float, has_mask: bool = False, causal: bool = True) -> None:
        for each in self.products:
            work.linear(tokens * each.uses, each.inputs, each.outputs, keeps=0, adapters=bool(each.target))
        work.attention(tokens, tokens, self.attention, causal)
        work.stacked = self.parameters - sum(each.inputs * each.outputs for each in self.products if each.target)
        # Only the gradient of a weight or of an adapter needs a product's input.
        spared = 0 if work.trained else sum(each.uses * each.inputs for each in self.products if not each.target)
        for kept in self.kept:
            values, pairs = (size / BF16 for size in (kept.compiled if work.compiled else kept.eager))
            values = max(values - spared, 0) if kept.module == "mlp" else values
            pairs = pairs or (has_mask and kept.module == "core_attn")  # the scores, or else the mask
            with work.inside(kept.module, inputs=work.stream if kept.module else 0):
                work.keep(tokens * (values + pairs * tokens))


@dataclass(frozen=True)
class HuggingFace(Architecture):
    """With no `config`, it stands for the model of --init-from, which has not been read yet."""

    config: str = ""  # its config.json
    rows: int = 0  # of the published embeddings
    vocabulary: int = 0  # with any added tokens
    hidden: int = 0
    tied: bool = False
    context: int | None = None  # the longest sequence that its config allows
    window: int | None = None  # the shortest span of any layer's attention
    blocks: tuple[Blocks, ...] = ()
    other_parameters: int = 0  # beside the blocks, the token embeddings and the output layer
    unused: tuple[str, ...] = ()  # the modules and weights that text does not pass through, such as a vision tower
    fixed: tuple[str, ...] = ()  # the weights that get no gradient
    # Its logits are cap * tanh(scale * product / cap). No scale: they are something else, and cannot be made in chunks.
    logit_scale: float | None = None
    logit_cap: float | None = None
    packs: bool = False  # whether the samples in one sequence leave each other alone
    has_plain_attention: bool = False  # within its window, which our kernel for packed samples can stand in for
    compiles: bool = False  # whether its blocks compile whole, for any length

    backend = "recipes.models.hf_text.network:HuggingFaceModel"
    norms_outputs = True
    is_resizable = False
    unsupported: ClassVar = dict.fromkeys(("tp", "pp", "cp", "sequence_parallel"), NOT_SPLIT)
    chat: ClassVar = Chat("", "### {role}\n", "\n\n")
    vision: ClassVar[Any] = None
    frames_in_a_slice: ClassVar = 0
    adaptable: ClassVar = {"attention": (), "mlp": ()}

    @property
    def model_type(self) -> str:
        return json.loads(self.config)["model_type"]

    @property
    def all_blocks(self) -> tuple[Blocks, ...]:
        return self.blocks

    def published(self) -> Published:
        return Published(
            "recipes.models.hf_text.weights:PublishedHuggingFace", json.loads(self.config or "{}"), is_own_class=True
        )

    def for_data(self, data: Text) -> Self:
        return replace(self, vocabulary=self.rows + data.added_tokens)

    def implications(self, settings: Mapping[str, Any]) -> Iterator[tuple[str, Any, str]]:
        yield "seq_length", min(settings["seq_length"], self.context or settings["seq_length"]), "the model's context"

    def packs_without_a_mask(self, data: Text) -> bool:
        return bool(data.pack and self.has_plain_attention and data.seq_length <= (self.window or data.seq_length))

    def compile_obstacle(self) -> str | None:
        return None if self.compiles else f"torch does not compile a block of {self.model_type} whole"

    def parts_of(self, layer: str) -> list[Part]:
        own = re.sub(r"^.*?\.\d+\.", "", layer)
        products = (each for kind in self.all_blocks for each in kind.products)
        targets = {each.target for each in products if each.name == own and each.target}
        return [Part(layer, target) for target in targets if own != layer]

    def weights(self) -> tuple[Weights, ...]:
        table = self.vocabulary * self.hidden
        return (
            Weights("token embeddings", "language", whole=table + self.other_parameters),
            *(each.weights("language") for each in self.blocks),
            Weights("output", "language", whole=0 if self.tied else table),
        )

    def count_work(self, data: Text, work: Mapping[str, Work]) -> None:
        tokens = data.seq_length
        has_mask = tokens > (self.window or tokens) or (data.pack and not self.packs_without_a_mask(data))
        for kind in self.blocks:
            work[kind.name].stream = tokens * self.hidden
            kind.count_work(work[kind.name], tokens, has_mask=bool(has_mask))
        output = work["output"]
        output.keep(2 * tokens * self.hidden)  # for the last norm, and for the loss
        output.linear(tokens, self.hidden, self.vocabulary, keeps=0)
        output.logits = tokens, self.vocabulary
        if self.logit_scale is None:
            output.keep(3 * tokens * self.vocabulary, fp32=True)
