"""TensorFlow's Example and TensorProto messages, in protobuf's wire format. Only TensorFlow ships both schemas."""

from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

from recipes.datasets.records import WIDTHS, Tensor

DTYPES = {1: "F32", 2: "F64", 14: "BF16", 19: "F16"}  # by TensorFlow's DataType
BYTES_LIST, FLOAT_LIST = 1, 2  # fields of a Feature
DTYPE, SHAPE, CONTENT = 1, 2, 4  # fields of a TensorProto


def parse_example(message: bytes) -> dict[str, Any]:
    """Each feature as bytes, a list of them, or a Tensor; None for integers. Raises ValueError for other messages."""
    parsed: dict[str, Any] = {}
    try:
        for features in _all(memoryview(message), 1):
            for entry in map(dict, map(_fields, _all(features, 1))):
                parsed[bytes(entry[1]).decode()] = _feature(dict(_fields(entry.get(2, b""))))
    except (IndexError, KeyError, TypeError) as error:
        raise ValueError(error) from None
    return parsed


def example_of(tensors: Mapping[str, Tensor]) -> bytes:
    """Encode the tensors as an Example, each as `tf.io.serialize_tensor` writes it."""
    codes, entries = {name: code for code, name in DTYPES.items()}, []
    for name, (dtype, shape, data) in tensors.items():
        dimensions = b"".join(_field(2, _field(1, size)) for size in shape)
        tensor = _field(DTYPE, codes[dtype]) + _field(SHAPE, dimensions) + _field(CONTENT, bytes(data))
        entries.append(_field(1, _field(1, name.encode()) + _field(2, _field(BYTES_LIST, _field(1, tensor)))))
    return _field(1, b"".join(entries))


def _feature(lists: dict[int, Any]) -> Any:
    if BYTES_LIST in lists:
        values = [_tensor(value) or bytes(value) for value in _all(lists[BYTES_LIST], 1)]
        return values[0] if len(values) == 1 else values
    if FLOAT_LIST in lists:
        data = b"".join(_all(lists[FLOAT_LIST], 1))
        return Tensor("F32", (len(data) // 4,), data)
    return None


def _tensor(value: memoryview) -> Tensor | None:
    """Decode a TensorProto. None unless the bytes are a whole tensor of floats."""
    if value[:1] != _field(DTYPE, 0)[:1]:
        return None
    try:
        found = dict(_fields(value))
        shape = tuple(dict(_fields(dimension)).get(1, 0) for dimension in _all(found[SHAPE], 2))
        tensor = Tensor(DTYPES[found[DTYPE]], shape, found[CONTENT])
        return tensor if len(tensor.data) == prod(shape) * WIDTHS[tensor.dtype] else None
    except (IndexError, KeyError, TypeError, ValueError):
        return None


def _all(message: memoryview, wanted: int) -> Iterator[Any]:
    return (value for number, value in _fields(message) if number == wanted)


def _fields(message: memoryview) -> Iterator[tuple[int, Any]]:
    position = 0
    while position < len(message):
        key, position = _read_number(message, position)
        number, kind = divmod(key, 8)
        if kind not in (0, 1, 2, 5):
            raise ValueError(f"wire type {kind}")
        size, position = _read_number(message, position) if kind in (0, 2) else (8 if kind == 1 else 4, position)
        if kind == 0:
            yield number, size
        elif (position := position + size) > len(message):
            raise ValueError("a field is longer than its message")
        else:
            yield number, message[position - size : position]


def _read_number(message: memoryview, start: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(message[start : start + 10]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, start + count + 1
    raise ValueError("a number has no end")


def _field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return _number(8 * number) + _number(value)
    return _number(8 * number + 2) + _number(len(value)) + value


def _number(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _number(value >> 7)
