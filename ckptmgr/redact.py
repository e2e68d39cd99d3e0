"""Taking secrets out of text, data and command lines, so that they reach no file or log."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from ckptmgr.secrecy import Span, is_named_secret, is_secret_name, secret_spans

SECRET = "<omitted: secret>"
VARIABLE = re.compile(r"<omitted: secret \$(\w+)>")
"""In a recorded command, it stands for the value of this environment variable."""
_OMISSION = re.compile(r"<omitted: secret(?: \$\w+)?>")
_SHORTEST = 6  # a shorter secret is too likely to equal an ordinary value


class Redactor:
    """Knows secrets by their names and forms, and the given ones wherever they turn up."""

    def __init__(self, known: Iterable[str] = ()) -> None:
        # Variables such as PWD and GOOGLE_APPLICATION_CREDENTIALS name places.
        self.known = frozenset(secret for secret in known if len(secret) >= _SHORTEST and not _is_path(secret))
        self._pattern = re.compile("|".join(map(_pattern, sorted(self.known, key=len, reverse=True))) or "(?!)")
        self.text = lru_cache(1 << 15)(self._text)  # Lightning's hyperparameters come again at each save

    def knowing(self, more: Iterable[str]) -> Redactor:
        return _redactor(self.known.union(more))

    def value(self, name: object, value: Any) -> Any:
        """Of a number or a string."""
        if is_named_secret(str(name), value):
            return SECRET
        return self.text(value) if isinstance(value, str) else value

    def key(self, key: str) -> str:
        """A name stays a name, even if someone has made that word their password."""
        return key if key.isalpha() and len(key) < 16 else self.text(key)

    def command(self, arguments: Sequence[str], mark: Callable[[str], str] = lambda _: SECRET) -> list[str]:
        """`mark` gives what is written in place of a secret."""
        return [self._hide(argument, spans, mark) for argument, spans in _with_spans(arguments)]

    def _text(self, text: str) -> str:
        return self._hide(text, secret_spans(text), lambda _: SECRET)

    def _hide(self, text: str, spans: Iterable[Span], mark: Callable[[str], str]) -> str:
        found = [match.span() for pattern in (self._pattern, _OMISSION) for match in pattern.finditer(text)]
        pieces, position = [], 0
        for start, stop in _merged([*spans, *found]):
            secret = text[start:stop]
            pieces += [text[position:start], secret if _OMISSION.fullmatch(secret.strip("\"'")) else mark(secret)]
            position = stop
        return "".join([*pieces, text[position:]])


def redactor() -> Redactor:
    """One that knows the secrets in this process's environment and on its command line."""
    # Decoding the environment would cost more than all the rest.
    return _for_process(tuple(getattr(os.environ, "_data", os.environ).items()), (*sys.orig_argv, *sys.argv))


def redact_text(text: str) -> str:
    return redactor().text(text)


def redact_command(arguments: Sequence[str]) -> list[str]:
    return redactor().command(arguments)


def redact_data(value: Any) -> Any:
    """Of dicts, lists and tuples of plain values. `engine.sanitize` is for any object."""
    hider = redactor()

    def visit(value: Any, name: object, within: object) -> Any:
        within = name if is_secret_name(str(name)) else within
        if isinstance(value, Mapping):
            keys = (hider.key(key) if isinstance(key, str) else key for key in value)
            return {key: visit(item, key, within) for key, item in zip(keys, value.values(), strict=True)}
        if type(value) in (list, tuple):
            return type(value)(visit(item, name, within) for item in value)
        return hider.value(within if within and isinstance(value, str) else name, value)

    return visit(value, "", "")


def recorded_command(arguments: Sequence[str], known: Iterable[str] = ()) -> list[str]:
    """Where a secret that is left out is the value of an environment variable, the variable is named."""
    variables = {
        value: f"<omitted: secret ${name}>"
        for name, value in sorted(os.environ.items(), key=lambda item: is_named_secret(*item))
        if re.fullmatch(r"\w+", name) and (len(value) >= _SHORTEST or is_named_secret(name, value))
    }

    def mark(secret: str) -> str:
        user, _, password = secret.partition(":")
        if secret not in variables and password in variables and (user in variables or _is_word(user)):
            return f"{variables.get(user, user)}:{variables[password]}"
        return variables.get(secret, SECRET)

    def whole(argument: str, hidden: str) -> str:
        """A URL with a password in it may itself be a variable's value."""
        value = next((value for value in (argument, argument.partition("=")[2]) if value in variables), None)
        if value is None or SECRET not in hidden or not hidden.startswith(start := argument.removesuffix(value)):
            return hidden
        return start + variables[value]

    return list(map(whole, arguments, redactor().knowing(known).command(arguments, mark), strict=True))


@lru_cache(1)
def _for_process(_: object, arguments: Sequence[str]) -> Redactor:
    secrets = [argument[slice(*span)] for argument, spans in _with_spans(arguments) for span in spans]
    for name, value in os.environ.items():
        secrets += [value] if is_named_secret(name, value) else [value[slice(*span)] for span in secret_spans(value)]
    return _redactor(frozenset(secret for secret in secrets if not _OMISSION.search(secret)))


_redactor = lru_cache(8)(Redactor)


def _is_path(text: str) -> bool:
    """A random key may start with a slash too, so the first directory must exist."""
    return text.startswith("~/") or os.path.exists(os.sep.join(text.split(os.sep)[:2]))


def _is_word(text: str) -> bool:
    return (text.isalpha() or text.isdigit()) and len(text) < 16


def _pattern(secret: str) -> str:
    """A password such as `postgres` must not cut into paths and longer words."""
    return rf"(?<![\w/.-]){re.escape(secret)}(?![\w/-]|\.\w|://)" if _is_word(secret) else re.escape(secret)


def _with_spans(arguments: Sequence[str]) -> Iterator[tuple[str, list[Span]]]:
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        name, equals, value = argument.partition("=")
        follows_option = re.fullmatch(r"--?[\w.-]+", previous) and not argument.startswith("--")
        if follows_option and is_named_secret(previous, argument):
            yield argument, [(0, len(argument))]
        elif equals and re.fullmatch(r"[+\w.-]+", name) and is_named_secret(name, value):
            yield argument, [(len(name) + 1, len(argument))]
        else:
            yield argument, list(secret_spans(argument))


def _merged(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, stop in sorted(spans):
        if merged and start < merged[-1][1]:
            start, stop = merged[-1][0], max(stop, merged.pop()[1])
        merged.append((start, stop))
    return merged
