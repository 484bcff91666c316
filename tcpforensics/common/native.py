"""The base class and type aliases from which the build derives C declarations."""

from array import array
from types import BuiltinMethodType
from typing import Any, ClassVar
lazy from annotationlib import Format, get_annotations
lazy from copy import deepcopy

type ByteView = memoryview
type Int64View = array[int]
type Float64View = memoryview[float]

ZEROS = {"int": 0, "float": 0.0, "bool": False}


def copy_native(original: Any, memo: dict[int, Any]) -> Any:
    """Deep-copy every field of `original`. This is `__deepcopy__` in both the plain and the compiled form."""
    cls: Any = type(original)
    clone = memo[id(original)] = cls.__new__(cls)
    for name in original._field_names.split():
        if (value := getattr(original, name)) is not None:
            setattr(clone, name, _copy_field(value, memo))
    return clone


def _copy_field(value: Any, memo: dict[int, Any]) -> Any:
    """Extend `deepcopy` to memory views, which it rejects, and to compiled bound methods, which it shares."""
    if isinstance(value, BuiltinMethodType) and hasattr(value.__self__, "_field_names"):
        return getattr(deepcopy(value.__self__, memo), value.__name__)
    if not isinstance(value, memoryview):
        return deepcopy(value, memo)
    if value.readonly:
        return value
    if isinstance(value.obj, array | bytearray) and value.nbytes == len(value.obj) * value.itemsize:
        return memoryview(deepcopy(value.obj, memo))  # still aliases the field that holds the array
    return memoryview(bytearray(value)).cast(value.format)  # type: ignore[call-overload]


class Native:
    """As in C, annotated numbers and flags start at zero, and references at None."""

    _field_names: ClassVar[str]  # space-separated: one string is the least code for the compiled form
    __deepcopy__ = copy_native

    def __init_subclass__(cls) -> None:
        annotations = get_annotations(cls, format=Format.STRING)
        cls._field_names = " ".join(annotations)
        for name, annotation in annotations.items():
            setattr(cls, name, ZEROS.get(annotation))


def checks_its_bounds[Function](function: Function) -> Function:
    """Mark a function that tests its whole index range itself, so that the build omits the check on each index."""
    return function
