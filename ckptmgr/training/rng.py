"""Random state: that of the global generators, and of those that a loader or a dataset holds."""

import random
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
import xxhash

from ckptmgr.training import search

GENERATORS = search.GENERATORS
_EPOCH_COUNTS = ("epoch", "_epoch", "current_epoch")
_numpy_state: Callable[[], Any] = np.random.get_state


class _EpochCount(NamedTuple):
    """Samplers and datasets that count their own passes seed each from the count, so it is treated as a generator."""

    attributes: dict[str, Any]
    name: str


def capture() -> dict[str, Any]:
    """The global generators, in LibreYOLO's layout."""
    _, keys, position, has_gauss, cached = _numpy_state()
    numpy = {"pos": int(position), "has_gauss": int(has_gauss), "cached_gaussian": float(cached)}
    state = {
        "torch": torch.get_rng_state(),
        "numpy": {"keys": torch.from_numpy(keys.astype(np.int64)), **numpy},
        "python": random.getstate(),
    }
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state_all()
    elif (device := torch.accelerator.current_accelerator(check_available=True)) and device.type != "cuda":
        state[device.type] = torch.get_device_module(device).get_rng_state()
    return state


def restore(state: Mapping[str, Any]) -> None:
    if state.get("torch") is not None:
        torch.set_rng_state(state["torch"])
    if numpy := state.get("numpy"):
        keys = numpy["keys"].numpy().astype(np.uint32)
        np.random.set_state(("MT19937", keys, numpy["pos"], numpy["has_gauss"], numpy["cached_gaussian"]))
    if state.get("python"):
        random.setstate(state["python"])
    device = torch.accelerator.current_accelerator(check_available=True)
    if device and state.get(device.type) is not None:
        if device.type == "cuda":
            torch.cuda.init()  # or a seed that the script has queued would be applied after this
            torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])
        else:
            torch.get_device_module(device).set_rng_state(state[device.type])


def branched(state: Mapping[str, Any], rank: int) -> dict[str, Any]:
    """A state for this rank alone, derived from another rank's."""
    present = capture()
    restore(state)
    seed = xxhash.xxh3_64_intdigest(packed()["torch"], seed=rank)
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    result = capture()
    restore(present)
    return result


def packed() -> dict[str, bytes]:
    """The global generators of the CPU, in a form that is quick to compare and to send."""
    _, keys, *rest = _numpy_state()
    return {
        "torch": get_state(torch.default_generator),
        "numpy": msgspec.msgpack.encode([keys.data, *rest]),
        "python": msgspec.msgpack.encode(random.getstate()),
    }


def unpack(states: Mapping[str, bytes]) -> None:
    """Set any of the generators from `packed`."""
    if "torch" in states:
        set_state(torch.default_generator, states["torch"])
    if "numpy" in states:
        keys, position, has_gauss, cached = msgspec.msgpack.decode(states["numpy"])
        np.random.set_state(("MT19937", np.frombuffer(keys, np.uint32), position, has_gauss, cached))
    if "python" in states:
        version, words, gauss = msgspec.msgpack.decode(states["python"])
        random.setstate((version, tuple(words), gauss))


def get_state(generator: Any) -> Any:
    """A storable value that compares with `==`."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, _EpochCount):
        return generator.attributes.get(generator.name)
    is_legacy = isinstance(generator, np.random.RandomState)
    return _without_arrays(generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state)


def _without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_arrays(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, _EpochCount):
        generator.attributes[generator.name] = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def get_states(generators: Mapping[str, Any]) -> dict[str, Any]:
    return {path: get_state(generator) for path, generator in generators.items()}


def set_states(generators: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    for path in generators.keys() & states.keys():
        set_state(generators[path], states[path])


def is_own(value: Any) -> bool:
    """Whether it is a generator that has a state, other than the global ones."""
    if not issubclass(type(value), GENERATORS) or isinstance(value, random.SystemRandom):
        return False
    return not any(value is shared for shared in (torch.default_generator, random._inst, np.random.mtrand._rand))


def kind_of(generator: Any) -> str:
    """All that `make` needs."""
    if isinstance(generator, torch.Generator):
        return f"torch {generator.device.type}"
    if isinstance(generator, random.Random):
        return "python "
    library = "legacy" if isinstance(generator, np.random.RandomState) else "numpy"
    return f"{library} {get_state(generator)['bit_generator']}"


def make(kind: str) -> Any:
    """A generator to take a stored state, or None if this machine has none of its kind."""
    library, _, variety = kind.partition(" ")
    if library == "torch":
        with suppress(RuntimeError):
            return torch.Generator(variety)
    elif library == "python":
        return random.Random(0)
    elif variety in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"):
        return (np.random.RandomState if library == "legacy" else np.random.Generator)(getattr(np.random, variety)(0))
    return None


def fits(generator: Any, state: Any) -> bool:
    """The script may have changed a generator's kind, or its device."""
    if not is_own(generator) or type(present := get_state(generator)) is not type(state):
        return False
    has_same_algorithm = type(state) is not dict or present["bit_generator"] == state.get("bit_generator")
    return has_same_algorithm and len(present) == len(state)


def generators_in(**roots: object) -> dict[str, Any]:
    """The generators that these objects hold, or that their code names, by path."""
    found: dict[str, Any] = {}
    for path, value, *_ in search.walk(roots, code=True):
        if is_own(value):
            found[path] = value
        elif hasattr(type(value), "__iter__") or hasattr(type(value), "__getitem__"):
            attributes = search.attributes_of(value)
            counts = (name for name in _EPOCH_COUNTS if type(attributes.get(name)) is int)
            found |= {f"{path}.{name}": _EpochCount(attributes, name) for name in counts}
    return found
