"""Options from YAML, a dict or OmegaConf. docs/reference/options.md explains each."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ckptmgr.errors import NotFoundError, OptionError
from ckptmgr.options import Options
from ckptmgr.redact import redact_text
from ckptmgr.storage import Location, open_store, reporting

MAX_BYTES, MAX_VALUES, MAX_DEPTH = 4 << 20, 200_000, 24
_TAG = "tag:yaml.org,2002:"
_CAN_BE_OFF = ("every_epochs", "every_steps", "every_minutes", "keep_every_steps", "ema")
_TEXT = ("directory", "monitor", "mode", "init_from", "mirror", "network")
_HYDRA = ("_target_", "_convert_", "_recursive_")
_Path = tuple[Any, ...]


@dataclass(kw_only=True)
class ManagerConfig(Options):
    """The structured config of `CheckpointManager`."""

    directory: Any = None


@dataclass(kw_only=True)
class CallbackConfig(ManagerConfig):
    """The structured config of `LibreCheckpoint`."""

    ema: Any = None
    network: str | None = None
    publish: bool = True


def read_config(
    config: Location | Mapping[str, Any] | DictConfig, overrides: Iterable[str] = (), *, callback: bool = False
) -> dict[str, Any]:
    """The keyword arguments that a config gives, checked, after overrides such as `"metadata.nc=3"`.

    Interpolations are resolved, but for those under `config`: that is stored with the run, and they may be secrets.
    """
    schema = CallbackConfig if callback else ManagerConfig
    where = redact_text(os.fspath(config)) if isinstance(config, str | os.PathLike) else "the config"
    with _explaining(where):
        given = _load(config)
    for override in [overrides] if isinstance(overrides, str) else overrides:
        with _explaining(f"the override of {str(override).partition('=')[0]}"):
            given = _overridden(given, override)
    with _explaining(where):
        given = {key: value for key, value in given.items() if key not in _HYDRA}
        _check_keys(given, schema)
        # Under the same parent, a part of a larger config can still refer to the rest.
        parent = config._get_parent() if isinstance(config, DictConfig) else None
        node = OmegaConf.create(given, parent=parent, flags={"allow_objects": True})  # type: ignore[arg-type]
        typed = OmegaConf.structured(schema)
        arguments = {key: _argument(node, typed, key) for key in given}
        schema(**arguments)
    return arguments


def read_metadata(items: Iterable[str]) -> dict[str, Any]:
    """The `metadata` option from YAML or JSON files and `key=value` items, each laid over those before it."""
    metadata: dict[str, Any] = {}
    for item in items:
        is_file = not re.match(r"[\w.]+=", item)
        with _explaining(redact_text(item.partition("=")[0])):
            if is_file:
                metadata |= _load(item, ("metadata",))
            else:
                metadata = _overridden({"metadata": metadata}, f"metadata.{item}")["metadata"]
    return metadata


@contextmanager
def _explaining(where: str) -> Iterator[None]:
    """Name the place and the cause, but quote no line, which might hold a secret."""
    try:
        yield
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise OptionError(f"In {where}{line}: {error.problem}.") from None
    except yaml.reader.ReaderError as error:
        raise OptionError(f"In {where}: {error.reason} at position {error.position}. Save it as UTF-8.") from None
    except RecursionError:
        raise OptionError(f"In {where}: values are nested over {MAX_DEPTH} deep.") from None
    except OmegaConfBaseException as error:
        raise OptionError(redact_text(f"In {where}, at {error.full_key}: {str(error).splitlines()[0]}")) from None
    except ValueError as error:
        raise OptionError(f"In {where}: {error}") from None


def _load(config: object, path: _Path = ()) -> dict[str, Any]:
    given: Any = config
    if isinstance(config, str | os.PathLike):
        directory, name = open_store(config).split()
        with reporting(f"read {directory}/{name}"):
            try:
                data = bytes(directory.read(name, 0, MAX_BYTES + 1))
            except FileNotFoundError:
                raise NotFoundError(f"There is no config file at {directory}/{name}.") from None
        if len(data) > MAX_BYTES:
            raise OptionError(f"The file is larger than {MAX_BYTES >> 20} MiB.")
        if name.lower().endswith(".json"):  # YAML takes neither JSON's tabs nor its escaped surrogate pairs
            data = json.dumps(json.loads(data, object_pairs_hook=_unique), ensure_ascii=False).encode()
        given = _parse(data, path)
    elif isinstance(config, DictConfig):
        given = OmegaConf.to_container(config, resolve=False)
    if given is not None and not isinstance(given, Mapping):
        raise OptionError(f"Expected lines of 'key: value', and found a {type(given).__name__}.")
    return dict(given or {})


def _parse(text: str | bytes, path: _Path) -> Any:
    """YAML as OmegaConf reads it, except where that would change what was typed."""
    loader = yaml.SafeLoader(text)
    root = loader.get_single_node()
    waiting: list[tuple[Any, _Path]] = [(root, path)] if root else []
    count = 0
    while waiting:
        node, path = waiting.pop()
        if (count := count + 1) > MAX_VALUES or len(path) > MAX_DEPTH:
            raise OptionError(f"There are over {MAX_VALUES:,} values, or they are nested over {MAX_DEPTH} deep.")
        if isinstance(node, yaml.MappingNode):
            _refuse_repeated_keys(node)
            for key, child in node.value:
                waiting += [(key, (None,)), (child, path if key.tag == f"{_TAG}merge" else (*path, key.value))]
        elif isinstance(node, yaml.SequenceNode):
            waiting += [(child, (*path, position)) for position, child in enumerate(node.value)]
        elif _stays_text(node, path):
            node.tag = f"{_TAG}str"
        elif not node.style and re.fullmatch(r"[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+", node.value):
            node.tag = f"{_TAG}float"  # YAML 1.1 takes 1e-3 for text
    return loader.construct_document(root) if root else None


def _stays_text(node: yaml.ScalarNode, path: _Path) -> bool:
    if path[:2] == ("metadata", "names") and len(path) == 3:  # classes may be called no, 007, 1.10 or null
        return bool(node.value)
    if len(path) == 1 and path[0] in _TEXT:
        return node.tag != f"{_TAG}null"
    if node.tag == f"{_TAG}timestamp" or (path == (None,) and node.tag == f"{_TAG}bool"):  # a key such as `on`
        return True
    # YAML 1.1 would read 010 as 8, and 1:30 as 90.
    return node.tag in (f"{_TAG}int", f"{_TAG}float") and bool(re.match(r"[-+]?0[0-9_]|.*:", node.value))


def _refuse_repeated_keys(node: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode) and key.tag != f"{_TAG}merge":
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(key.value)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise OptionError(f"{key} is given twice.")
    return dict(pairs)


def _overridden(given: dict[str, Any], override: str) -> dict[str, Any]:
    name, equals, text = str(override).partition("=")
    path = tuple(name.strip().split("."))
    if not equals or not all(path):
        raise OptionError("Write an override as key=value, such as keep_last=3 or metadata.nc=80.")
    return dict(_with(given, path, _parse(text, path)))


def _with(container: Any, path: _Path, value: Any) -> Any:
    """A copy with `value` at `path`. The caller's own config is never changed."""
    if not path:
        return value
    if OmegaConf.is_config(container):
        container = OmegaConf.to_container(container, resolve=False)
    key = int(path[0]) if path[0].isdecimal() else path[0]
    if isinstance(container, list | tuple) and key in range(len(container)):
        return [_with(item, path[1:], value) if position == key else item for position, item in enumerate(container)]
    if container is not None and not isinstance(container, Mapping):
        raise OptionError(f"There is no {path[0]} to set in a {type(container).__name__}. Override it as a whole.")
    known = container or {}
    key = path[0] if path[0] in known else key
    return {**known, key: _with(known.get(key), path[1:], value)}


def _check_keys(given: Mapping[str, Any], schema: type[ManagerConfig]) -> None:
    for key in (given.keys() & CallbackConfig.__dataclass_fields__.keys()) - schema.__dataclass_fields__.keys():
        raise OptionError(f"{key} is an option of LibreCheckpoint, and not of CheckpointManager.")
    schema.check_names(dict.fromkeys(map(str, given)))


def _argument(node: DictConfig, typed: DictConfig, key: str) -> Any:
    value = node[key]
    if key == "config":
        return value
    if OmegaConf.is_config(value):
        value = OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
    if key in _CAN_BE_OFF and (value is False or value in ("off", "none", "None")):
        return None
    if key == "resume" and isinstance(value, str) and value.isdecimal():
        return int(value)
    if key == "ema":
        return {name: _number(item) for name, item in value.items()} if isinstance(value, dict) else _number(value)
    if isinstance(value, float) and value.is_integer():  # as in 2e9
        return int(value)
    if not isinstance(value, str) or key in _TEXT or CallbackConfig.__dataclass_fields__[key].type is Any:
        return value
    typed[key] = value  # a number or a flag that came as text, as all do from the environment
    return typed[key]


def _number(value: object) -> object:
    return float(value) if isinstance(value, str) and re.fullmatch(r"[0-9]*\.?[0-9]+", value) else value
