"""TensorFlow's Example and TensorProto messages, read and written by protobuf."""

import contextlib
from array import array
from collections.abc import Mapping
from functools import cache
from math import prod
from typing import Any

from recipes.datasets.records import WIDTHS, Tensor

DTYPES = {1: "F32", 2: "F64", 14: "BF16", 19: "F16"}  # by TensorFlow's DataType
# The fields that are used, each with its number and type; a list is a repeated one. Only TensorFlow ships both schemas.
SCHEMA: dict[str, dict[str, tuple[int, Any]]] = {
    "Example": {"features": (1, "Features")},
    "Features": {"feature": (1, ["Entry"])},
    "Entry": {"key": (1, "bytes"), "value": (2, "Feature")},
    "Feature": {"bytes_list": (1, "BytesList"), "float_list": (2, "FloatList")},
    "BytesList": {"value": (1, ["bytes"])},
    "FloatList": {"value": (1, ["float"])},
    "Tensor": {"dtype": (1, "int32"), "tensor_shape": (2, "Shape"), "tensor_content": (4, "bytes")},
    "Shape": {"dim": (2, ["Dim"])},
    "Dim": {"size": (1, "int64")},
}


def parse_example(message: bytes) -> dict[str, Any]:
    """Each feature as bytes, a list of them, or a Tensor; None for integers. Raises ValueError for other messages."""
    return {each.key.decode(): _feature(each.value) for each in _parsed("Example", message).features.feature}


def example_of(tensors: Mapping[str, Tensor]) -> bytes:
    """Encode the tensors as an Example, each as `tf.io.serialize_tensor` writes it."""
    codes, example = {name: code for code, name in DTYPES.items()}, _messages()["Example"]()
    for name, (dtype, shape, data) in tensors.items():
        sizes = {"dim": [{"size": size} for size in shape]}
        tensor = _messages()["Tensor"](dtype=codes[dtype], tensor_shape=sizes, tensor_content=bytes(data))
        example.features.feature.add(key=name.encode()).value.bytes_list.value.append(tensor.SerializeToString())
    return example.SerializeToString()


def _feature(feature: Any) -> Any:
    if feature.HasField("bytes_list"):
        values = [_tensor(value) or value for value in feature.bytes_list.value]
        return values[0] if len(values) == 1 else values
    if feature.HasField("float_list"):
        return Tensor("F32", (len(feature.float_list.value),), array("f", feature.float_list.value[:]).tobytes())
    return None


def _tensor(value: bytes) -> Tensor | None:
    """Decode a TensorProto. None unless the bytes are a whole tensor of floats."""
    with contextlib.suppress(KeyError, ValueError):
        found = _parsed("Tensor", value)
        tensor = Tensor(DTYPES[found.dtype], tuple(each.size for each in found.tensor_shape.dim), found.tensor_content)
        return tensor if len(tensor.data) == prod(tensor.shape) * WIDTHS[tensor.dtype] else None
    return None


def _parsed(kind: str, message: bytes) -> Any:
    from google.protobuf.message import DecodeError

    try:
        return _messages()[kind].FromString(message)
    except DecodeError as error:
        raise ValueError(error) from None


@cache
def _messages() -> dict[str, Any]:
    from google.protobuf import descriptor_pb2, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="example.proto")
    for name, fields in SCHEMA.items():
        message = file.message_type.add(name=name)
        for field, (number, kind) in fields.items():
            label, kind = ("LABEL_REPEATED", kind[0]) if isinstance(kind, list) else ("LABEL_OPTIONAL", kind)
            typed = {"type_name": kind} if kind in SCHEMA else {"type": f"TYPE_{kind.upper()}"}
            message.field.add(name=field, number=number, label=label, **typed)
    return message_factory.GetMessages([file])
