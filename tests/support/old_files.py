"""Files as Python 2 and the first releases of torch wrote them, which no installed torch does."""

import io
import pickle
import struct
import tarfile
from collections import OrderedDict
from pathlib import Path
from typing import NamedTuple

import torch

KINDS = {torch.float32: "Float", torch.float16: "Half", torch.float64: "Double", torch.int64: "Long"}


class Name(NamedTuple):
    module: str
    name: str


class Call(NamedTuple):
    function: Name
    arguments: tuple = ()
    state: object = None


class Reference(NamedTuple):
    id: object


def dumps(value, tensor=None):
    """With the opcodes of Python 2. `tensor` tells what is written for one."""

    def each(items):
        return b"".join(map(one, items))

    def one(item):
        match item:
            case Name(module, name):
                return f"c{module}\n{name}\n".encode()
            case Call(function, arguments, state):
                return each([function, arguments]) + pickle.REDUCE + (one(state) + pickle.BUILD if state else b"")
            case Reference(key):
                return one(key) + pickle.BINPERSID
            case torch.Tensor():
                return one(tensor(item))
            case str() | bytes():
                data = item.encode() if isinstance(item, str) else item
                head = b"U%c" % len(data) if len(data) < 256 else pickle.BINSTRING + struct.pack("<i", len(data))
                return head + data + pickle.BINPUT + b"\x01"
            case int() if 2**31 <= item < 2**63:
                return b"I%d\n" % item
            case OrderedDict():
                return one(Call(Name("collections", "OrderedDict"), ([list(pair) for pair in item.items()],)))
            case dict():
                return b"}(" + each(part for pair in item.items() for part in pair) + pickle.SETITEMS
            case list():
                return b"](" + each(item) + pickle.APPENDS
            case tuple():
                return b"(" + each(item) + pickle.TUPLE
        return pickle.dumps(item, 2)[2:-1]

    return b"\x80\x02" + one(value) + pickle.STOP


def storage_bytes(tensor, before=0):
    elements = torch.cat([tensor.new_zeros(before), tensor.detach().reshape(-1)])
    return struct.pack("<q", len(elements)) + elements.numpy().tobytes()


def layout(tensor):
    return tuple(tensor.shape), tensor.contiguous().stride()


def save_row(value, path, *, rebuilt=True):
    """Trained on a GPU. Each tensor is in a view of its storage. Unless `rebuilt`, it is an object of a CUDA class."""
    stored = {}

    def write(tensor):
        key, kind, length = str(10**14 - len(stored)), KINDS[tensor.dtype], tensor.numel()
        stored[key] = storage_bytes(tensor, before=3)
        view = f"{key}0", 3, length
        storage = Reference(("storage", Name("torch", f"{kind}Storage"), key, "cuda:3", 3 + length, view))
        if rebuilt:
            return Call(Name("torch._utils", "_rebuild_tensor"), (storage, 0, *layout(tensor)))
        return Call(Name("torch.cuda", f"{kind}Tensor"), (), (storage, 0, *layout(tensor)))

    start = dumps(torch.serialization.MAGIC_NUMBER) + dumps(1001) + dumps({"little_endian": True})
    body = dumps(value, write) + dumps(sorted(stored))
    Path(path).write_bytes(start + body + b"".join(stored[key] for key in sorted(stored)))
    return Path(path)


def save_tar(value, path):
    """As the first files of torchvision's zoo, with every tensor as a parameter."""
    tensors, storages, views = [], [], []

    def write(tensor):
        key, kind = 10**14 + 3 * len(tensors), KINDS[tensor.dtype]
        storages.append(dumps((key + 1, "cuda:0", Name("torch", f"{kind}Storage"))) + storage_bytes(tensor, before=2))
        views.append((key + 2, key + 1, 1, tensor.numel() + 1))
        shape, strides = layout(tensor)
        numbers = struct.pack(f"<ii{2 * len(shape) + 1}q", len(shape), 0x7F3A, *shape, *strides, 1)
        tensors.append(dumps((key, key + 2, Name("torch.cuda", f"{kind}Tensor"))) + numbers)
        return Call(Name("torch.nn.parameter", "Parameter"), (), (Reference(str(key)), None, None, True, False))

    members = {"sys_info": dumps({"protocol_version": 1000}), "pickle": dumps(value, write)}
    members["tensors"] = dumps(len(tensors)) + b"".join(tensors)
    members["storages"] = dumps(len(storages)) + b"".join(storages) + dumps(views)
    with tarfile.open(path, "w:", format=tarfile.PAX_FORMAT) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), 1484000000.5
            archive.addfile(member, io.BytesIO(data))
    return Path(path)
