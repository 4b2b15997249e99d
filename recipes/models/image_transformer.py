"""What the architectures share that train in one of diffusers' image transformers, by flow matching."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self

from recipes.models.denoiser import PLAIN_TORCH, TOWER, Denoiser, image_features, text_and_image_tokens
from recipes.spec.architecture import Adapted, Published, Weights
from recipes.spec.data import Captioned
from recipes.spec.work import Work

Tokens = Literal["image", "text", "both", "one"]
STREAMS: tuple[Tokens, ...] = ("image", "text")  # each has layers of its own in a joint block


class Linear(NamedTuple):
    inputs: int
    outputs: int
    tokens: Tokens  # that it runs on
    target: str = ""  # its word in --lora-targets
    bias: bool = False
    sharing: int = 1  # so many like it take the same input, as q, k and v do

    @property
    def parameters(self) -> int:
        return self.sharing * (self.inputs + self.bias) * self.outputs


class Group(NamedTuple):
    """One of `blocks` like blocks; or, with none, the layers outside the blocks."""

    name: str
    blocks: int
    layers: tuple[Linear, ...]
    vectors: int = 0  # the parameters of its norms
    tokens: Tokens = "both"  # that attend to each other
    # What it keeps for backward beside its layers' inputs and its attention's, in hidden sizes a token.
    kept: tuple[float, float] = (0, 0)  # uncompiled, and compiled
    is_split: bool = True  # or else each context parallel rank runs it on all tokens


@dataclass(frozen=True)
class ImageTransformer(Denoiser):
    """Its latents are a VAE's, and it takes them in patches of 16 x 16 pixels."""

    backend = "recipes.backend.models.flow:FlowModel"
    adapter: ClassVar[str]  # the subclass of `FlowAdapter`, as MODULE:CLASS
    class_name: ClassVar[str]  # of the transformer
    published_names: ClassVar[Mapping[str, str]]  # the config's key for each field
    free_keys: ClassVar[frozenset[str]] = frozenset()
    offers = frozenset({"flow_shift", "timesteps"})
    unsupported: ClassVar = {name: reason for name, reason in PLAIN_TORCH.items() if name != "cp"}
    varies_with_caption: ClassVar[bool] = False  # whether the number of its tokens does

    @property
    @abstractmethod
    def hidden(self) -> int: ...

    @abstractmethod
    def layers(self) -> Iterator[Group]:
        """All of the model, in the order of the forward pass."""

    def split_tokens(self, data: Captioned) -> list[int]:
        return text_and_image_tokens(self, data)

    def weights(self) -> tuple[Weights, ...]:
        def adapted(group: Group, target: str) -> int:
            return sum(each.sharing * (each.inputs + each.outputs) for each in group.layers if each.target == target)

        return tuple(
            Weights(
                group.name,
                TOWER,
                whole=group.vectors + sum(each.parameters for each in group.layers),
                blocks=group.blocks,
                adapted=Adapted(*(adapted(group, target) for target in vars(Adapted()))),
            )
            for group in self.layers()
        )

    def count_work(self, data: Captioned, work: Mapping[str, Work]) -> None:
        for group in self.layers():
            own, h = work[group.name], self.hidden
            image, text = (1 + data.references) * data.height * data.width / 16**2, data.text_length
            counts = {"image": image, "text": text, "both": image + text}
            cp = own.layout.cp if group.is_split else 1
            counts = {name: count / cp for name, count in counts.items()} | {"one": 1}
            tokens = counts[group.tokens]
            for each in group.layers:
                count = counts[each.tokens]
                with own.inside({"attention": "core_attn", "mlp": "mlp"}.get(each.target, "")):
                    own.linear(
                        count, each.inputs, each.sharing * each.outputs, on_data=not group.blocks, adapters=each.sharing
                    )
                    own.keep(
                        count * each.sharing * each.outputs
                        if each.outputs > each.inputs and each.target == "mlp"
                        else 0
                    )
            if group.blocks:
                own.stream, own.keys = tokens * h, 2 * tokens * cp * h
                own.attention(tokens, tokens * cp, h)
                with own.inside("core_attn"):
                    own.keep(tokens * h + own.keys)
                own.keep(tokens * h * (group.kept[own.compiled] - (not own.needs_last)))

    def published(self) -> Published:
        values = {key: getattr(self, name) for name, key in self.published_names.items()}
        config = {key: list(value) if isinstance(value, tuple) else value for key, value in values.items()}
        return Published(self.adapter, {"_class_name": self.class_name, **config}, "transformer", free=self.free_keys)

    def following(self, config: Mapping[str, Any]) -> Self:
        values = {name: config[key] for name, key in self.published_names.items()}
        return replace(
            self, **{name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}
        )

    def feature_shapes(self, data: Any) -> dict[str, tuple[int, ...]]:
        return image_features(data, (16, data.height // 8, data.width // 8), self.text_size)  # type: ignore[attr-defined]
