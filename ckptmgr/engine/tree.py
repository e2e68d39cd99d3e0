"""State as tagged JSON and named tensors. Values return with their types, and reading imports and runs nothing."""

import base64
import datetime
import math
import pathlib
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from omegaconf import DictConfig, ListConfig, OmegaConf
from torch import Tensor

from ckptmgr.engine.lazy import ATOMS, LazyArray, LazyTensor
from ckptmgr.engine.tensors import CHANNELS_LAST, DTYPE_NAMES, ORDINARY, TORCH_DTYPES, is_distributed
from ckptmgr.errors import DamagedError, UnstorableError

MAX_DEPTH = 64
_INLINE_BYTES = 1024
_FACTORIES: dict[str | None, Any] = {None: None, **{kind.__name__: kind for kind in (list, dict, set, int, float, str)}}


class _Codec(NamedTuple):
    """A type that is stored as `{"$tag": simpler value}`."""

    tag: str
    simplify: Callable[[Any], Any]
    rebuild: Callable[[Any], Any]


def _text(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


def _ordered(items: Any) -> list[Any]:
    return sorted(items, key=repr)  # so that equal state gives equal bytes


def _config(container: Any) -> Any:
    if not isinstance(container, dict | list):  # a string would be parsed as YAML
        raise TypeError("an OmegaConf value is not a container")
    return OmegaConf.create(container, flags={"allow_objects": True})


def _ordered_dict(value: tuple[dict[Any, Any], Any]) -> Any:
    result: Any = OrderedDict(value[0])
    if value[1] is not None:
        result._metadata = value[1]
    return result


_PATH = _Codec("path", str, pathlib.Path)
_CONFIG = _Codec("omegaconf", lambda config: OmegaConf.to_container(config, resolve=False), _config)
_CODECS: dict[type, _Codec] = {
    tuple: _Codec("tuple", list, tuple),
    set: _Codec("set", _ordered, set),
    frozenset: _Codec("frozenset", _ordered, frozenset),
    deque: _Codec("deque", lambda value: [list(value), value.maxlen], lambda value: deque(*value)),
    # A module's state dict carries the versions of its layers as an attribute.
    OrderedDict: _Codec("ordered", lambda value: [dict(value), getattr(value, "_metadata", None)], _ordered_dict),
    Counter: _Codec("counter", dict, lambda value: Counter(dict(value))),
    defaultdict: _Codec(
        "defaultdict",
        lambda value: [{kind: name for name, kind in _FACTORIES.items()}[value.default_factory], dict(value)],
        lambda value: defaultdict(_FACTORIES[value[0]], value[1]),
    ),
    Namespace: _Codec("namespace", vars, lambda value: Namespace(**value)),
    SimpleNamespace: _Codec("simplenamespace", vars, lambda value: SimpleNamespace(**value)),
    bytes: _Codec("bytes", _text, base64.b64decode),
    bytearray: _Codec("bytearray", _text, lambda value: bytearray(base64.b64decode(value))),
    complex: _Codec("complex", lambda value: [value.real, value.imag], lambda value: complex(*value)),
    pathlib.PosixPath: _PATH,
    pathlib.WindowsPath: _PATH,
    pathlib.PurePosixPath: _Codec("posixpath", str, pathlib.PurePosixPath),
    pathlib.PureWindowsPath: _Codec("windowspath", str, pathlib.PureWindowsPath),
    datetime.datetime: _Codec("datetime", datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    datetime.date: _Codec("date", datetime.date.isoformat, datetime.date.fromisoformat),
    datetime.timedelta: _Codec(
        "timedelta", lambda value: [value.days, value.seconds, value.microseconds], lambda v: datetime.timedelta(*v)
    ),
    torch.Size: _Codec("size", list, torch.Size),
    torch.dtype: _Codec("dtype", DTYPE_NAMES.__getitem__, TORCH_DTYPES.__getitem__),
    torch.device: _Codec("device", str, torch.device),
    DictConfig: _CONFIG,
    ListConfig: _CONFIG,
}


def _numpy_dtype(description: Any) -> np.dtype[Any]:
    dtype = np.lib.format.descr_to_dtype(description)
    if dtype.hasobject:
        raise TypeError("an array holds objects")
    return dtype


def _array(value: list[Any]) -> Any:
    dtype, shape, data = _numpy_dtype(value[0]), tuple(value[1]), value[2]
    if not isinstance(data, LazyTensor):
        return np.frombuffer(bytearray(base64.b64decode(data)), dtype).reshape(shape)
    if (data.dtype, data.shape) != (torch.uint8, (math.prod(shape) * dtype.itemsize,)) or min(shape, default=0) < 0:
        raise ValueError("an array does not match its bytes")
    return LazyArray(data, dtype, shape)


_REBUILD: dict[str, Callable[[Any], Any]] = {
    **{f"${codec.tag}": codec.rebuild for codec in _CODECS.values()},
    "$float": float,
    "$int": lambda value: int(value, 16),
    "$str": lambda value: base64.b64decode(value).decode(errors="surrogatepass"),
    "$array": _array,
    "$scalar": lambda value: _array(value)[()],
}


class Encoded(NamedTuple):
    """Dicts that have been encoded already, and the tensors that are stored for them."""

    json: Mapping[int, Any] = {}
    """By the `id` of the dict."""
    tensors: Sequence[Tensor] = ()
    positions: Mapping[str, int] = {}
    by_address: Mapping[int, str] = {}


def is_storable(value: Any) -> bool:
    try:
        Encoder().encode(value, "")
    except UnstorableError:
        return False
    return True


class Encoder:
    """Gives JSON that shares nothing with the state, and collects the tensors, each of them once."""

    def __init__(self, earlier: Encoded = Encoded()) -> None:  # noqa: B008 (it is immutable)
        self.tensors: dict[str, Tensor] = {}
        """Those beyond the earlier ones."""
        self._earlier = earlier
        self._by_address: dict[int, str] = {}
        self._by_view: dict[object, str] = {}

    def encode(self, value: Any, path: str, depth: int = 0) -> Any:
        kind = type(value)
        if kind in ORDINARY:
            return self._tensor(value, path)
        if value is None or kind is bool:
            return value
        if kind is int:
            return value if -(2**63) <= value < 2**63 else {"$int": hex(value)}
        if kind is float:
            return value if value - value == 0 else {"$float": repr(value)}
        if kind is str:
            plain = value.isascii() or not any("\ud800" <= character <= "\udfff" for character in value)
            return value if plain else {"$str": _text(value.encode(errors="surrogatepass"))}
        if depth >= MAX_DEPTH:
            raise UnstorableError(f"Cannot save {path[:200]}: it holds itself, or is nested over {MAX_DEPTH} deep.")
        if kind is dict:
            return self._earlier.json.get(id(value)) or self._mapping(value, path, depth + 1)
        if kind is list:
            if _is_json_already(value):
                return value.copy()
            return [self.encode(item, f"{path}/{i}", depth + 1) for i, item in enumerate(value)]
        if codec := _CODECS.get(kind):
            try:
                simpler = codec.simplify(value)
            except KeyError:
                raise _refusal(value, path) from None
            if kind is OrderedDict:  # its tensors keep the names that they would have in a dict
                return {"$ordered": [self.encode(item, path, depth) for item in simpler]}
            if kind is set or kind is frozenset:
                _check_hashed(simpler, path)
            return {f"${codec.tag}": self.encode(simpler, path, depth)}
        if isinstance(value, Tensor):
            if not is_distributed(value) and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
                raise _refusal(value, path)
            return self._tensor(value if is_distributed(value) else value.as_subclass(Tensor), path)
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject and not np.ma.isMaskedArray(value):
            return self._numpy(value, path, depth)
        raise _refusal(value, path)

    def _mapping(self, value: dict[Any, Any], path: str, depth: int) -> Any:
        encode, tensor, result, plain = self.encode, self._tensor, {}, True
        for key, item in value.items():
            if type(key) is not str or key[:1] == "$" or not key.isascii():
                plain = False
            name = f"{path}/{key}"
            result[key] = tensor(item, name) if type(item) in ORDINARY else encode(item, name, depth)
        if plain:
            return result
        _check_hashed(result, path)
        keys = self.encode(list(result), f"{path}/keys", depth)
        return {"$dict": [keys, list(result.values())]}

    def _numpy(self, value: Any, path: str, depth: int) -> Any:
        array = np.asarray(value)
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        scalar = isinstance(value, np.generic)
        if scalar or data.size <= _INLINE_BYTES:
            stored = _text(data.tobytes())
        else:
            stored = self._tensor(torch.from_numpy(data if data.flags.writeable else data.copy()), path)
        description = self.encode(np.lib.format.dtype_to_descr(array.dtype), path, depth)
        return {"$scalar" if scalar else "$array": [description, list(array.shape), stored]}

    def _tensor(self, tensor: Tensor, name: str) -> Any:
        tensors, earlier = self.tensors, self._earlier
        if not name.isascii():
            name = name.encode(errors="replace").decode()
        while name in tensors or name in earlier.positions:
            name += f"~{len(tensors) + len(earlier.tensors)}"
        try:
            # Every DTensor's address is 0, and so is that of an empty or a meta tensor.
            address = tensor.data_ptr() or -id(tensor)
        except RuntimeError:
            raise _refusal(tensor, name) from None
        first = earlier.by_address.get(address) or self._by_address.setdefault(address, name)
        if first is not name:
            other = tensors[first] if first in tensors else earlier.tensors[earlier.positions[first]]
            self._by_view.setdefault(view_of(other), first)
            first = self._by_view.setdefault(view_of(tensor), name)
        if first is name:
            tensors[name] = tensor
        if tensor.is_cpu and tensor.is_contiguous():
            return {"$tensor": first}
        layout = None if tensor.is_contiguous() else CHANNELS_LAST.get(tensor.ndim)
        channels_last = layout is not None and tensor.is_contiguous(memory_format=layout)
        return {"$tensor": [first, tensor.device.type, channels_last]}


def _check_hashed(keys: Iterable[Any], path: str) -> None:
    for key in keys:
        if isinstance(key, Tensor):
            raise UnstorableError(f"Cannot save {path}: a tensor is a key of it. Use a name or a position instead.")
        if type(key) in (tuple, frozenset):
            _check_hashed(key, path)


def _is_json_already(items: list[Any]) -> bool:
    """Long lists are mostly of names or of numbers."""
    kinds = set(map(type, items))
    if kinds == {int}:
        return bool(min(items) >= -(2**63) and max(items) < 2**63)
    return kinds <= {str} and "".join(items).isascii()


def view_of(tensor: Tensor) -> object:
    """Equal for tensors that are stored as one."""
    address = tensor.data_ptr() or -id(tensor)
    return address, tensor.device, tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()


def check_storable(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in DTYPE_NAMES or tensor.is_meta or tensor.layout != torch.strided or tensor.is_nested:
        raise _refusal(tensor, name)


def type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")


def _refusal(value: object, path: str) -> UnstorableError:
    if type(value) in ORDINARY and isinstance(value, Tensor):
        kind = f"a {value.layout} tensor of {value.dtype} on {value.device}".replace("torch.strided ", "")
        return UnstorableError(f"Cannot save {path}: it is {kind}. Keep a dense tensor of an ordinary dtype instead.")
    if isinstance(value, tuple):
        return UnstorableError(f"Cannot save {path}: it is a {type_name(value)}. Keep it as a plain tuple instead.")
    return UnstorableError(
        f"Cannot save {path}: it is a {type_name(value)}, and checkpoints hold no pickles. "
        "Keep tensors, arrays, numbers, strings and plain containers of them instead."
    )


def decode(value: Any, tensors: Mapping[str, LazyTensor], where: str) -> Any:
    def visit(value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is dict and type(name := value.get("$tensor")) is str:
            return tensors[name]
        if kind is not dict and kind is not list:
            return value
        if depth > 5 * MAX_DEPTH:  # a tag adds levels of its own
            raise ValueError("it is nested too deeply")
        if kind is list:
            return value if ATOMS.issuperset(map(type, value)) else [visit(item, depth + 1) for item in value]
        tag = next(iter(value), "")
        if tag == "$tensor":
            name, device, channels_last = value[tag]
            tensors[name].device, tensors[name].channels_last = str(device), bool(channels_last)
            return tensors[name]
        if tag == "$dict":
            return dict(zip(*visit(value[tag], depth + 1), strict=True))
        if tag[:1] == "$":
            return _REBUILD[tag](visit(value[tag], depth + 1))
        return {key: visit(item, depth + 1) for key, item in value.items()}

    try:
        return visit(value, 0)
    except Exception as error:
        raise DamagedError(f"{where} is not valid: {type(error).__name__}: {error}") from error
