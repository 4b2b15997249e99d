"""From a plan of version 1 to one of today. Its choices become ordinary options, and its misreadings are dropped."""

from typing import Any

from recipes.spec.plan import IMPLIED

# What a run of version 1 read in another way, by its kind of data and its `data_version`.
READ_DIFFERENTLY = {
    ("text", 1): "special tokens in the text; system turns, tools, weights and several images in a chat",
    ("images", 1): "the frame rate of clips; kohya's folders; held-out splits; more formats of images",
    ("text", 2): "NaN, numbers, and several columns of questions; text that is templated already; the ends of answers; "
    "a processor's own chat template, and its padding of images",
    ("images", 2): "colour profiles, HDR and the shape of pixels; masks, dataset.toml and regularisation images",
}


def upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    data, optimizer, chosen = dict(stored.get("data", {})), dict(stored.get("optimizer", {})), dict[str, Any]()
    reading = data.pop("data_version", 1)
    if data.get("path") and "seq_length" in data:
        chosen = {"start_token": False} | ({"family_markup": True, "pad_to_length": True} if reading == 1 else {})
    if data.get("path") and stored.get("family") == "llama4":
        chosen["max_tiles"] = 1
    if optimizer.get("lr_schedule") is None and optimizer.get("min_lr") is not None:
        optimizer["lr_schedule"] = "cosine"
    tuning = stored.get("tuning", {})
    split = {"lora_split_output": True} if stored.get("family") == "flux" and tuning.get("finetune") == "lora" else {}
    origins = {name: origin for name, origin in stored["origins"].items() if name != "data_version"}
    origins |= dict.fromkeys(chosen | split, f"{IMPLIED}an earlier release")
    return stored | {"data": data | chosen, "optimizer": optimizer, "tuning": tuning | split, "origins": origins}


def read_differently(stored: dict[str, Any]) -> list[str]:
    """The things in a stored plan's data that are now read in another way, if it has any of them."""
    data = stored.get("data", {})
    if stored["version"] != 1 or not data.get("path"):
        return []
    kind = "text" if "seq_length" in data else "images"
    found = [READ_DIFFERENTLY[kind, each] for each in range(data.get("data_version", 1), 3)]
    return found + (["copies of held-out samples"] if data.get("val_data") or data.get("val_fraction") else [])
