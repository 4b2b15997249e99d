"""A published model's config.json, held against the one that an architecture stands for."""

import json
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from recipes.spec.architecture import Published

Config = Mapping[str, Any]
# Each key of the libraries' configs, with its default. A test keeps it current.
DEFAULTS = Path(__file__).with_name("config_defaults.json")
SECTIONS = ("text_config", "vision_config")
TIED = "tie_word_embeddings"
ROPE_TYPES = ("default", "mrope", "linear", "llama3")  # those that change nothing but the frequencies
# Keys of related models and newer releases, with the value at which each changes nothing.
FOREIGN: dict[str, Any] = dict.fromkeys(("sliding_window", "attn_logit_softcapping", "final_logit_softcapping"))
FOREIGN |= {"partial_rotary_factor": 1, "rope_interleaved": False}


@cache
def _tables() -> dict[str | None, Any]:
    return json.loads(DEFAULTS.read_bytes())


def kind_of(config: Config) -> str | None:
    kind = config.get("model_type") or config.get("_class_name")
    return kind if isinstance(kind, str) else None


def in_known_form(config: Config) -> dict[str, Any]:
    """The config as published models and our checkpoints have it. transformers 5 reads that, but moves some keys."""
    known = {key: in_known_form(v) if key in SECTIONS and isinstance(v, dict) else v for key, v in config.items()}
    if isinstance(known.get("rope_parameters"), dict):
        scaling = dict(known.pop("rope_parameters"))
        known |= {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling}
        known["rope_scaling"] = None if scaling in ({}, {"rope_type": "default"}, {"rope_type": "axial"}) else scaling
    if kind_of(known) == "qwen3_moe" and "num_local_experts" in known:
        known["num_experts"] = known.pop("num_local_experts")
    if isinstance(known.get("text_config"), dict) and TIED in known:
        known["text_config"] = {TIED: known[TIED]} | known["text_config"]
    return known


def completed(config: Config, defaults: Config | None = None) -> dict[str, Any]:
    """The config with its library's defaults, which a saved one may leave out."""
    defaults = _tables().get(kind_of(config), {}) if defaults is None else defaults
    found = {**defaults, **config}
    for name in defaults.keys() & set(SECTIONS):
        # Older configs have the decoder's keys at the top.
        flat = {key: config[key] for key in config if key not in (*SECTIONS, "model_type")}
        section = config.get(name) or (flat if name == "text_config" else {})
        found[name] = completed(section, defaults[name]) if isinstance(section, dict) else section
    return found


def own_config(published: Published, config: Config) -> Config:
    inner = config.get(published.within or "")
    return inner if isinstance(inner, dict) else config


def differences(published: Published, config: Config) -> list[str]:
    """Each key at which a config is not the architecture's, or asks for mathematics that it does not have."""
    if published.is_own_class:
        return []
    own = own_config(published, completed(config))
    kind, wanted = kind_of(own), kind_of(published.config)
    if kind not in (wanted, None):
        return [f"{'model_type' if 'model_type' in own else '_class_name'} is {kind[:80]}, not {wanted}"]
    found = list(_differences(published, published.config, own, _tables().get(kind_of(published.config), {}), ""))
    text = own.get("text_config")
    scaling = (text if isinstance(text, dict) else own).get("rope_scaling")
    if (
        isinstance(scaling, dict)
        and (kind := scaling.get("rope_type", scaling.get("type", "default"))) not in ROPE_TYPES
    ):
        found.append(f"rope_scaling is {kind}, not one of {', '.join(ROPE_TYPES)}")
    if config.get("quantization_config"):
        found.append("it is quantized")
    return found


def _differences(published: Published, wanted: Config, config: Config, defaults: Config, prefix: str) -> Iterator[str]:
    free = published.free.union(_tables()["common"])
    usual = {key: value for key, value in {**FOREIGN, **defaults}.items() if key not in free and "_token_" not in key}
    for key, value in {**usual, **wanted}.items():
        found = config.get(key, value)
        if isinstance(value, dict) and isinstance(found, dict):
            yield from _differences(published, wanted.get(key, {}), found, defaults.get(key) or {}, f"{prefix}{key}.")
            continue
        found = _as_derived(key, config) if found is None else list(found) if isinstance(found, tuple) else found
        if found != value and (found or value) and found != published.derived.get(key, value):
            yield f"{prefix}{key} is {str(found)[:80]}, not {value}"


def _as_derived(key: str, config: Config) -> Any:
    """What transformers takes for a size that is None."""
    heads, hidden = config.get("num_attention_heads"), config.get("hidden_size")
    if key == "head_dim" and isinstance(heads, int) and isinstance(hidden, int) and heads:
        return hidden // heads
    return heads if key == "num_key_value_heads" else None


def unknown_keys(published: Published, config: Config) -> list[str]:
    """The keys that the model's library does not know, and so passes over."""
    if published.is_own_class:
        return [key for key in ("output_router_logits",) if config.get(key)]  # no balance loss is added
    defaults = _tables().get(kind_of(config), {})
    known = {*_tables()["common"], *FOREIGN, *published.free, *SECTIONS, *defaults}
    known.update(*(defaults.get(name, ()) for name in SECTIONS))
    sections = {"": config} | {f"{name}.": config[name] for name in SECTIONS if isinstance(config.get(name), dict)}
    keys = ((prefix, key) for prefix, section in sections.items() for key in section)
    return [
        prefix + key for prefix, key in keys if key not in known and not key.startswith("_") and "_token_" not in key
    ]
