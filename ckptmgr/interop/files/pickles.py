"""Looking into a pickle without running it, and putting one from Python 2 in the words of torch's safe loader."""

import io
import pickle
import pickletools
from collections.abc import Collection
from contextlib import suppress
from typing import IO, Any, NamedTuple

from torch import _weights_only_unpickler

from ckptmgr.errors import FormatError, listed

_STRINGS = ("STRING", "BINSTRING", "SHORT_BINSTRING")
_MEMOS = ("PUT", "BINPUT", "LONG_BINPUT")


class NeedsPickleError(FormatError):
    def __init__(self, where: object, names: Collection[str]) -> None:
        needs = f"pickled {listed(names)}" if names else "a pickle that torch's safe loader cannot read"
        super().__init__(
            f"{where} holds {needs}, and loading that would run code from the file. If you trust it, pass "
            "allow_pickle=True, or --allow-pickle to a command."
        )


class Outline(NamedTuple):
    value: Any
    """With a stand-in for each class, function and object. That of a class has its `__name__`."""
    names: set[tuple[str, str]]
    """What it would import."""
    references: list[Any]
    """Its persistent ids, in order."""

    def unsafe_names(self) -> list[str]:
        return sorted(f"{module}.{name}" for module, name in self.names if not _is_safe(module, name))


class _StandIn:
    def __init__(self, *_: Any, **__: Any) -> None:
        """Takes whatever a pickle can do to an object, and keeps nothing."""

    __call__ = __setstate__ = __setitem__ = append = extend = add = __init__


class _Outliner(pickle.Unpickler):
    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream, encoding="latin-1")
        self.names, self.references = set[tuple[str, str]](), list[Any]()

    def find_class(self, module: str, name: str) -> Any:
        self.names.add((module, name))
        return type(name, (_StandIn,), {})  # a pickle can set attributes on a class too

    def persistent_load(self, reference: Any) -> Any:
        self.references.append(reference)
        return type("Reference", (_StandIn,), {})


def outline(stream: IO[bytes]) -> Outline:
    """Of the pickle at which the stream stands. This fails only if the pickle is broken."""
    outliner = _Outliner(stream)
    return Outline(outliner.load(), outliner.names, outliner.references)


def _is_safe(module: str, name: str) -> bool:
    with suppress(pickle.UnpicklingError):
        _weights_only_unpickler.load(io.BytesIO(_global(module, name) + pickle.STOP))
        return True
    return False


def modernized(data: bytes, names: Collection[tuple[str, str]]) -> bytes:
    """The same pickle, without Python 2's strings and long numbers, and with tensor classes that need no GPU."""
    has_arrays = any(module.startswith("numpy") for module, _ in names)
    steps = list(pickletools.genops(data))
    stops = [*(start for _, _, start in steps[1:]), len(data)]
    pieces, last = list[bytes](), (0, None)
    for (code, argument, start), stop in zip(steps, stops, strict=True):
        piece = data[start:stop]
        if code.name in _STRINGS:
            piece = _string(str(argument), may_be_array=has_arrays)
        elif code.name in ("INT", "LONG"):
            piece = _atom(argument)
        elif code.name == "GLOBAL":
            piece = _global(*str(argument).split(" ", 1))
        elif code.name == "BINPERSID" and isinstance(last[1], str):  # the tar layout has its numbers as text
            pieces[last[0]] = _atom(int(last[1]))
        if code.name not in _MEMOS:
            last = len(pieces), argument
        pieces.append(piece)
    return b"".join(pieces)


def _string(text: str, *, may_be_array: bool) -> bytes:
    """Python 2 has one type for text and bytes. numpy takes its bytes back from Latin-1, as which they were read."""
    with suppress(UnicodeError):
        text = text if may_be_array else text.encode("latin-1").decode()
    data = text.encode()
    return pickle.BINUNICODE + len(data).to_bytes(4, "little") + data


def _atom(number: object) -> bytes:
    return pickle.dumps(number, 2)[2:-1]  # less the protocol and the full stop


def _global(module: str, name: str) -> bytes:
    if module == "torch.cuda" and name.endswith(("Tensor", "Storage")):
        module = "torch"
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()
