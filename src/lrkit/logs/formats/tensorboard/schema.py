"""The fields of TensorFlow's Event message that contain scalars. Protobuf skips the others."""

import struct
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, message_factory


class _Field(NamedTuple):
    name: str
    number: int
    #: A scalar type, or a key of `_MESSAGES`.
    type_name: str
    is_repeated: bool = False
    #: Only in a oneof does a missing number differ from 0.
    is_in_oneof: bool = False


_MESSAGES = {
    "Event": [_Field("step", 2, "int64"), _Field("summary", 5, "Summary")],
    "Summary": [_Field("value", 1, "Value", is_repeated=True)],
    "Value": [
        _Field("tag", 1, "string"),
        _Field("simple_value", 2, "float", is_in_oneof=True),
        _Field("tensor", 8, "Tensor", is_in_oneof=True),
    ],
    "Tensor": [
        _Field("dtype", 1, "int32"),
        _Field("tensor_content", 4, "bytes"),
        _Field("float_val", 5, "float", is_repeated=True),
        _Field("double_val", 6, "double", is_repeated=True),
    ],
}
#: For the `dtype` values DT_FLOAT and DT_DOUBLE.
_CONTENT_FORMATS = {1: struct.Struct("<f"), 2: struct.Struct("<d")}


def _build_event_class() -> Any:
    file_descriptor = descriptor_pb2.FileDescriptorProto(name="event.proto", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message_descriptor = file_descriptor.message_type.add(name=message_name)
        if any(field.is_in_oneof for field in fields):
            message_descriptor.oneof_decl.add(name="payload")
        for field in fields:
            label = "LABEL_REPEATED" if field.is_repeated else "LABEL_OPTIONAL"
            options: dict[str, Any] = {"oneof_index": 0} if field.is_in_oneof else {}
            if field.type_name in _MESSAGES:
                options["type_name"] = field.type_name
            else:
                options["type"] = f"TYPE_{field.type_name.upper()}"
            message_descriptor.field.add(
                name=field.name, number=field.number, label=label, **options
            )
    return message_factory.GetMessages([file_descriptor])["Event"]


Event = _build_event_class()


def get_scalar(value: Any) -> float | None:
    """Return the number in a summary's `value`, or None for a histogram, an image or text."""
    scalar: float = value.simple_value
    if scalar or value.HasField("simple_value"):
        return scalar
    tensor = value.tensor
    numbers = tensor.float_val or tensor.double_val
    if len(numbers) == 1:
        return float(numbers[0])
    content_format = _CONTENT_FORMATS.get(tensor.dtype)
    if content_format and len(tensor.tensor_content) == content_format.size:
        return float(content_format.unpack(tensor.tensor_content)[0])
    return None
