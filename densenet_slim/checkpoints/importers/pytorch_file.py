"""Reads the files of `torch.save`, in the zip and the legacy serialization, without PyTorch.

The pickle is parsed, never loaded: a name in it is not imported or called, but becomes an inert `_Object`.
"""

import contextlib
import dataclasses
import functools
import io
import itertools
import pickletools
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from densenet_slim.checkpoints.importers import resolver
from densenet_slim.utils import dtypes, files
from densenet_slim.utils.errors import UserError

MAX_PICKLE_BYTES = 32 << 20
MAX_DIRECTORY_BYTES = 4 << 20  # of the zip archive's list of entries
MAX_STORAGE_BYTES = 400 << 20  # of the tensors that are read, which excludes an optimizer's
MAX_STEPS = 250_000  # pickle opcodes, plus the values visited afterwards
_MAX_STRING_LENGTH = 300
_FLOATS = {"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16"}
_ITEM_SIZES = {"Double": 8, "Float": 4, "Half": 2, "BFloat16": 2, "Long": 8, "Int": 4, "Short": 2, "ComplexFloat": 8}
_ITEM_SIZES |= {"ComplexDouble": 16, "QInt32": 4}  # the other storage types have 1 byte per item
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_CONSTANTS |= dict.fromkeys(("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8", "LONG4"))  # values are dropped
_NUMBERS = {"BININT", "BININT1", "BININT2", "BINFLOAT", "LONG1", "INT"}
_STRINGS = {"BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BINSTRING", "SHORT_BINSTRING"}
_PARAMETER_BUILDERS = ("._rebuild_parameter", "._rebuild_parameter_with_state", ".parameter.Parameter")
_READ_ERRORS = (ValueError, LookupError, TypeError, AttributeError, OverflowError, EOFError, OSError, RuntimeError)


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class _Object:
    """A dictionary, a global, or the result of a call that is not made. `name` is the qualified name of its class."""

    name: str
    arguments: Any = ()
    state: Any = None
    items: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    """A floating-point tensor. `np.asarray` reads it, while its file is open."""

    shape: tuple[int, ...]
    read_array: Callable[[], np.ndarray]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.read_array()


@contextlib.contextmanager
def open_pytorch_file(path: str) -> Iterator[tuple[dict[str, Tensor], dict[str, Any]]]:
    """Yields the floating-point tensors by name, and the pickled objects' class names and plain attributes by name.

    In a name, `/` precedes a container's key and `.` an object's attribute, as in `state_dict/features.conv0.weight`.
    Tensors that view the same data are the same `Tensor`. An object's class is its attribute `__class__`.

    Raises:
        UserError: If the file is corrupt or exceeds a limit of this module. Reading a `Tensor` can raise it too.
    """
    with contextlib.ExitStack() as stack:
        with _convert_errors(path):
            reader = _Reader(stack.enter_context(files.open_file(path, "rb")), path)
        yield reader.tensors, reader.attributes


@contextlib.contextmanager
def _convert_errors(path: str) -> Iterator[None]:
    try:
        yield
    except (*_READ_ERRORS, zipfile.BadZipFile, zlib.error, struct.error) as error:
        detail = " ".join(str(error)[:_MAX_STRING_LENGTH].split())
        raise UserError(f"{path} is not a readable PyTorch file ({detail})") from None


class _LimitedFile:
    """A file whose `read` refuses more than `limit` bytes, since ZipFile reads a directory of any declared size."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.limit = file, MAX_DIRECTORY_BYTES

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def read(self, size: int = -1) -> bytes:
        if size > self.limit:
            raise ValueError(f"its zip archive declares a section over the limit of {self.limit >> 20} MiB")
        return self._file.read(size)


class _Reader:
    def __init__(self, file: IO[bytes], path: str) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.attributes: dict[str, Any] = {}
        self._file, self._path, self._steps, self._read_size = file, path, itertools.count(), 0
        self._item_sizes: dict[str, int] = {}  # by storage key
        self._visited_ids: set[int] = set()
        self._read_storage = functools.cache(self._read_uncached_storage)
        self._create_tensor = functools.cache(self._create_uncached_tensor)
        header = file.read(32)
        file.seek(0)
        if not header.startswith(resolver.ZIP_MAGIC) and resolver.PYTORCH_MAGIC not in header:
            raise ValueError("torch.save did not write it")
        self._root = self._open_zip() if header.startswith(resolver.ZIP_MAGIC) else self._open_legacy()
        self._visit_value("", self._root)

    def _open_zip(self) -> Any:
        try:
            archive = zipfile.ZipFile(file := _LimitedFile(self._file))  # type: ignore[call-overload]
        except zipfile.BadZipFile:
            raise ValueError("its zip archive is truncated or corrupt") from None
        file.limit = MAX_STORAGE_BYTES
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if "data.pkl" not in entries or any(entry.compress_type > zipfile.ZIP_DEFLATED for entry in entries.values()):
            raise ValueError("torch.save did not write this zip archive")
        if "byteorder" in entries and archive.open(entries["byteorder"]).read(3) == b"big":
            raise ValueError("it is big-endian")
        if entries["data.pkl"].file_size > MAX_PICKLE_BYTES:
            raise ValueError(f"its pickle exceeds the limit of {MAX_PICKLE_BYTES >> 20} MiB")
        self._sizes = {name.removeprefix("data/"): entry.file_size for name, entry in entries.items()}
        self._read_bytes = lambda key: archive.open(entries[f"data/{key}"]).read(self._sizes[key])
        return self._parse_pickle(io.BytesIO(archive.open(entries["data.pkl"]).read(MAX_PICKLE_BYTES)))

    def _open_legacy(self) -> Any:
        """Five pickles precede the storages, each of which has an 8-byte item count and then its items."""
        stream, file_size = io.BytesIO(self._file.read(MAX_PICKLE_BYTES)), files.get_size(self._path)
        try:
            _magic, _version, _system, root, keys = (self._parse_pickle(stream) for _ in range(5))
        except ValueError:
            if stream.tell() < min(file_size, MAX_PICKLE_BYTES):
                raise
            raise ValueError(f"its pickle is truncated, or exceeds the limit of {MAX_PICKLE_BYTES >> 20} MiB") from None
        position, offsets, self._sizes = stream.tell(), {}, {}

        def read_range(start: int, size: int) -> bytes:
            self._file.seek(start)
            return self._file.read(size)

        for key in keys:
            self._count_step()
            if not isinstance(key, str) or key not in self._item_sizes:
                raise ValueError("it lists a storage that its pickle lacks")
            size = int.from_bytes(read_range(position, 8), "little") * self._item_sizes[key]
            offsets[key], self._sizes[key], position = position + 8, size, position + 8 + size
            if position > file_size:
                raise ValueError(f"it is truncated at {file_size:,} bytes")
        self._read_bytes = lambda key: read_range(offsets[key], self._sizes[key])
        return root

    def _count_step(self) -> None:
        if next(self._steps) > MAX_STEPS:
            raise ValueError(f"its pickle exceeds the limit of {MAX_STEPS:,} opcodes and values")

    def _parse_pickle(self, stream: IO[bytes]) -> Any:
        """Returns the next pickle, of protocol 2 to 5, as numbers, strings, tuples, lists and `_Object`s."""
        stack: list[Any] = []
        outer_stacks, memo = [], {}  # type: ignore[var-annotated]
        for opcode, argument, _ in pickletools.genops(stream):
            self._count_step()
            if (name := opcode.name) in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
                memo[len(memo) if argument is None else argument] = stack[-1]
            elif name in ("BINGET", "LONG_BINGET"):
                stack.append(memo[argument])
            elif name in _NUMBERS:
                stack.append(argument if abs(argument) < 2**63 else None)  # type: ignore[arg-type,operator]
            elif name in _STRINGS or name in _CONSTANTS:
                stack.append(_CONSTANTS[name] if name in _CONSTANTS else str(argument)[:_MAX_STRING_LENGTH])
            elif name == "MARK":
                outer_stacks.append(stack)
                stack = []
            elif name == "GLOBAL":
                stack.append(_Object(str(argument)[:_MAX_STRING_LENGTH].replace(" ", ".")))
            elif name not in ("PROTO", "FRAME", "STOP"):
                if pickletools.markobject in opcode.stack_before:
                    operands, stack = stack, outer_stacks.pop()
                else:
                    operands = [stack.pop() for _ in opcode.stack_before][::-1]
                self._apply_opcode(name, operands, stack)
        return stack[-1]

    def _apply_opcode(self, name: str, operands: list[Any], stack: list[Any]) -> None:
        if name in ("APPEND", "SETITEM", "BUILD"):
            stack.append(operands.pop(0))  # the target, which the opcodes with a mark also leave on the stack
        match name, operands:
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3" | "FROZENSET", _:
                stack.append(tuple(operands))
            case "EMPTY_DICT" | "EMPTY_LIST" | "EMPTY_SET", _:
                stack.append(_Object("dict") if name == "EMPTY_DICT" else [])
            case "APPEND" | "APPENDS" | "ADDITEMS", _:
                if isinstance(stack[-1], list):
                    stack[-1] += operands
            case "SETITEM" | "SETITEMS", _:  # Keys become text, since a nested tuple's hash can take exponential time.
                for key, value in zip(operands[::2], operands[1::2], strict=True):
                    stack[-1].items[str(key if isinstance(key, str | int) else len(stack[-1].items))] = value
            case "BUILD", [state]:
                stack[-1].state = state
            case "STACK_GLOBAL", [str(module), str(attribute)]:
                stack.append(_Object(f"{module}.{attribute}"))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX", [_Object(name=class_name), arguments, *_]:
                stack.append(_Object(class_name, arguments))
            case "BINPERSID", [("storage", _Object(name=class_name), str(key), *_) as identifier]:
                kind = class_name.rpartition(".")[2].removesuffix("Storage")
                self._item_sizes[key] = _ITEM_SIZES.get(kind, 1)
                view = identifier[5] if len(identifier) > 5 else None  # (key, offset, size), before PyTorch 0.4.1
                stack.append((key, _FLOATS.get(kind), view[1] if view else 0))
            case "BINPERSID", [("module", class_object, *_)]:  # the legacy format adds the class's source text
                stack.append(class_object)
            case _ if name not in ("POP", "POP_MARK"):
                raise ValueError(f"its pickle has an invalid or unsupported {name} opcode")

    def _visit_value(self, name: str, value: Any, separator: str = "/") -> None:
        """Adds the contents of `value` to `tensors` and `attributes`. `separator` precedes its children's keys."""
        self._count_step()
        if len(name) >= _MAX_STRING_LENGTH or not name.isprintable():
            return
        match value:
            case _Object("torch._utils._rebuild_tensor" | "torch._utils._rebuild_tensor_v2", arguments):
                (key, dtype, view_offset), offset, shape, strides = arguments[:4]
                if dtype in _FLOATS.values():
                    numbers = (view_offset, offset, *shape[:9], *strides[:9])
                    is_valid = all(type(number) is int and number >= 0 for number in numbers)
                    if not (is_valid and isinstance(key, str) and len(shape) == len(strides) < 9):
                        raise ValueError(f"{name} has an invalid storage, shape, offset or stride")
                    self.tensors[name] = self._create_tensor(key, dtype, view_offset + offset, shape, strides)
            case _Object(class_name, (data, *_)) if class_name.endswith(_PARAMETER_BUILDERS):
                self._visit_value(name, data)
            case str() | int() | float():
                self.attributes[name] = value
            case _Object() | list() | tuple() if id(value) not in self._visited_ids:
                self._visited_ids.add(id(value))
                for key, child in self._list_children(value):
                    is_registry = separator == "." and key in ("_modules", "_parameters", "_buffers")
                    child_name = name if is_registry else f"{name}{separator}{key}" if name else key
                    self._visit_value(child_name, child, "." if is_registry else "/")
                if isinstance(value, _Object) and value.name not in ("dict", "collections.OrderedDict"):
                    self.attributes[f"{name}.__class__".lstrip(".")] = value.name
                    self._visit_value(name, value.state, ".")

    def _list_children(self, value: Any) -> Iterator[tuple[str, Any]]:
        match value:
            case _Object("collections.OrderedDict", [list(pairs)]):  # as Python 2 pickles it
                return ((key if isinstance(key, str) else "", child) for key, child in pairs)
            case _Object():
                return iter(value.items.items())
        return ((str(index), child) for index, child in enumerate(value))

    def _create_uncached_tensor(
        self, key: str, dtype_name: str, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> Tensor:
        def read_array() -> np.ndarray:
            with _convert_errors(self._path):
                items = np.frombuffer(self._read_storage(key), dtypes.get_dtype(dtype_name))
                end = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
                if end >= len(items) or 0 in shape:
                    raise ValueError(f"a tensor of shape {list(shape)} is empty or exceeds its storage {key}")
                byte_strides = [stride * items.itemsize for stride in strides]
                words = items.view(f"u{items.itemsize}")[offset:]  # as_strided does not preserve bfloat16
                return np.lib.stride_tricks.as_strided(words, shape, byte_strides).view(items.dtype)

        return Tensor(shape, read_array)

    def _read_uncached_storage(self, key: str) -> bytes:
        self._read_size += self._sizes[key]
        if self._read_size > MAX_STORAGE_BYTES:
            raise ValueError(f"its network exceeds the limit of {MAX_STORAGE_BYTES >> 20} MiB")
        return self._read_bytes(key)
