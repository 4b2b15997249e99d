"""Finds the fields of `recipes.models.hf_text.HuggingFace`."""

import contextlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from recipes.backend.patches.transformers import known_packing
from recipes.models.hf_text import Blocks, HuggingFace, Kept, Product, is_within, tiny
from recipes.models.hf_text.library import make, make_empty, read_config, set_tensor
from recipes.models.hf_text.trace import RAMP, Tally, Trace, bytes_by_module, module_of, stacked_modules
from recipes.stored.weights import WeightsError

TOKENS = 256  # and twice as many, to tell what grows with their square
MOST_REAL_PARAMETERS = 400_000_000  # of a model that is built with values
# peft and Megatron give these no adapters either.
NOT_ADAPTED = re.compile(r"(^|\.)(experts|gate|router|shared_expert_gate)(\.|$)")


def examined(config: Mapping[str, Any]) -> dict[str, Any]:
    """The `model`, and its `twin` if the config can be made narrow. Without one, nothing is packed or compiled."""
    model, twin, found = sized(config), None, {}
    with contextlib.suppress(Exception):  # whatever a config of other proportions makes the library raise
        twin = sized(tiny.narrowed(config))
    if small := next((each for each in (twin, model) if each and each.parameters <= MOST_REAL_PARAMETERS), None):
        found = _behaviour(small)
    return {"model": asdict(replace(model, **found)), "twin": twin and asdict(replace(twin, **found))}


def _behaviour(small: HuggingFace) -> dict[str, Any]:
    torch.manual_seed(0)
    model = make(json.loads(small.config), torch.float32)
    is_causal, packs, is_maskless = tiny.dependencies(model)
    if not is_causal:
        raise WeightsError(f"a token of {small.model_type} depends on later ones, so it is no causal language model")
    # A recurrent layer, which cannot be packed, is unrolled anew for each length.
    compiles = packs and tiny.compiles(model, list(stacked_modules(model).values()))
    return {"packs": packs, "has_plain_attention": is_maskless, "compiles": compiles}


def sized(config: Mapping[str, Any]) -> HuggingFace:
    text = read_config(config).get_text_config()
    context = value if type(value := getattr(text, "max_position_embeddings", None)) is int and value > 0 else None
    tokens = torch.arange(2 * min(TOKENS, (context or 2 * TOKENS) // 2))[None] % min(text.vocab_size, 200)
    model, (short, long) = traced(config, [{"input_ids": each} for each in (tokens.chunk(2, dim=1)[0], tokens)])
    weights, table, head = dict(model.named_parameters()), model.get_input_embeddings(), model.get_output_embeddings()
    if type(head) is not nn.Linear or head.out_features != table.num_embeddings:
        raise WeightsError("its output layer is not one linear layer over the vocabulary")
    is_tied = head.weight is table.weight
    if len(list(model.named_parameters(remove_duplicate=False))) > len(weights) + is_tied:
        raise WeightsError("its layers share weights, which FSDP cannot shard")
    experts = {name for name in weights if ".experts." in name and is_within(name, tuple(long.blocks))}  # used or not
    used = {name: weight for name, weight in weights.items() if name in long.touched or name in experts}
    if scalars := [name for name, weight in used.items() if not weight.ndim]:
        raise WeightsError(f"its weight {scalars[0]} has no axis to be sharded along")
    blocks = tuple(_with_work(*each, short, long) for each in kinds(model, used, long.blocks))
    if not blocks:
        raise WeightsError("it has no list of blocks")
    rows, hidden = head.weight.shape
    others = sum(weight.numel() for weight in used.values()) - sum(each.count * each.parameters for each in blocks)
    spans = (getattr(text, name, None) for name in ("sliding_window", "attention_chunk_size"))
    scale, cap = _scale_and_cap(long.logits.detach().flatten().double()) if head.bias is None else (None, None)
    return HuggingFace(
        json.dumps(config),
        rows=rows,
        vocabulary=rows,
        hidden=hidden,
        tied=is_tied,
        context=context,
        window=min((each for each in spans if type(each) is int and each > 0), default=None),
        blocks=blocks,
        other_parameters=others - rows * hidden * (1 if is_tied else 2),
        unused=outermost(weights.keys() - used.keys(), set(used)),
        fixed=outermost(used.keys() - long.trained - experts, long.trained | experts),
        logit_scale=scale,
        logit_cap=cap,
    )


def _without_values(config: Mapping[str, Any]) -> Any:
    """Only the matrices are fake, so the model can still look at its tokens, positions and masks."""

    def hollow(module: nn.Module, name: str, weight: nn.Parameter | None) -> nn.Parameter | None:
        if weight is None or weight.ndim < 2 or weight.is_meta:
            return None
        return nn.Parameter(weight.to("meta"), weight.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(hollow):
        model = make_empty(config, torch.bfloat16)
    with FakeTensorMode(allow_non_fake_inputs=True):
        matrices = (each for each in model.parameters() if each.is_meta)
        fakes = {
            each: nn.Parameter(torch.empty(each.shape, dtype=torch.bfloat16), each.requires_grad) for each in matrices
        }
    for name, weight in list(model.named_parameters(remove_duplicate=False)):
        if weight.is_meta:
            set_tensor(model, name, fakes[weight])
        elif weight.is_floating_point():
            weight.data = weight.data.bfloat16()  # as Megatron will, where the library would keep fp32
    return model


def traced(config: Mapping[str, Any], inputs: list[dict[str, torch.Tensor]]) -> tuple[Any, list[Trace]]:
    model = _without_values(config)
    with known_packing(False):
        try:
            return model, [Trace(model, each) for each in inputs]
        except Exception:  # some layers choose their path by their values
            if sum(weight.numel() for weight in model.parameters()) > MOST_REAL_PARAMETERS:
                raise
        model = make(config, torch.bfloat16)
        return model, [Trace(model, each) for each in inputs]


def kinds(model: Any, weights: Mapping[str, nn.Parameter], paths: Iterable[str]) -> Iterator[tuple[str, Blocks]]:
    """Blocks are of one kind if they have the same class and weights. Gives the path of the first, and their sizes."""
    alike: dict[tuple[Any, ...], list[str]] = {}
    for path in paths:
        shapes = [
            (name.removeprefix(path), each.shape) for name, each in weights.items() if name.startswith(f"{path}.")
        ]
        alike.setdefault((type(model.get_submodule(path)).__name__, *shapes), []).append(path)
    named = Counter[str]()
    for (name, *shapes), (first, *others) in alike.items():
        named[name] += 1
        parameters = sum(shape.numel() for _, shape in shapes)
        yield first, Blocks(name if named[name] == 1 else f"{name} {named[name]}", 1 + len(others), parameters)


def _with_work(path: str, kind: Blocks, short: Trace, long: Trace) -> Blocks:
    before, after, tokens = short.blocks[path], long.blocks[path], short.tokens
    attention = _growth(before.other_products, after.other_products, tokens)[1] / 2
    return replace(
        kind, attention=attention, products=tuple(products(path, long)), kept=tuple(_kept(before, after, tokens))
    )


def products(path: str, trace: Trace) -> Iterator[Product]:
    tally = trace.blocks[path]
    for weight, (rows, inputs, outputs) in tally.products.items():
        name = weight.removeprefix(f"{path}.").removesuffix(".weight")
        is_adapted = name in tally.called and weight in trace.trained and not NOT_ADAPTED.search(name)
        target = "attention" if module_of(name) == "core_attn" else "mlp"
        yield Product(name, inputs, outputs, rows / trace.tokens, target if is_adapted else "")


def _kept(short: Tally, long: Tally, tokens: int) -> Iterator[Kept]:
    eager, compiled = (
        [bytes_by_module(getattr(each, name)) for each in (short, long)] for name in ("saved", "around_products")
    )
    for module in eager[1]:
        yield Kept(module, *(_growth(before[module], after[module], tokens) for before, after in (eager, compiled)))


def _growth(short: int, long: int, tokens: int) -> tuple[float, float]:
    """The share of each token and of each pair, in a figure of this many tokens and of twice as many."""
    per_pair = max(long - 2 * short, 0) / (2 * tokens**2)
    return max(long / (2 * tokens) - per_pair * 2 * tokens, 0), per_pair


def _scale_and_cap(logits: torch.Tensor) -> tuple[float | None, float | None]:
    """From what the model made of RAMP, in the place of its output layer's products."""
    if logits.shape == RAMP.shape:
        scale, cap = float(f"{logits[0] / RAMP[0]:.6g}"), float(f"{logits[-1]:.6g}")
        if torch.allclose(logits, scale * RAMP, rtol=1e-5):
            return scale, None
        if torch.allclose(logits, cap * torch.tanh(scale * RAMP / cap), rtol=1e-5):
            return scale, cap
    return None, None


def outermost(names: set[str], others: set[str]) -> tuple[str, ...]:
    """The fewest modules and weights that hold these weights, and none of the others."""
    taken = {".".join(name.split(".")[:depth]) for name in others for depth in range(name.count(".") + 2)}
    prefixes = ((".".join(name.split(".")[: depth + 1]) for depth in range(name.count(".") + 1)) for name in names)
    return tuple(sorted({next(prefix for prefix in each if prefix not in taken) for each in prefixes}))
