"""Recognising secrets in names, text and command lines, so that they reach no file or log."""

import re
from collections.abc import Sequence

SECRET = "<omitted: secret>"

_SECRET_NAME = re.compile(
    r"(?:^|_)(?:secrets?|passwords?|passwd|passphrase|pwd|credentials?|auth|authorization|apikey"
    r"|(?:hf|api)?token(?:_value)?"
    r"|(?:api|access|secret|private|account|license|subscription|encryption|auth|ssh|s3|aws|azure|gcp|google|hf|wandb"
    r"|comet|neptune|kaggle|roboflow|openai|anthropic|gemini)_keys?(?:_id)?"
    r"|(?:db|database|smtp|ftp|proxy|user|admin)_pass|webhook(?:_url)?"
    r"|connection_string|storage_options)$"
)
# In language models a token is a piece of text.
_VOCABULARY = re.compile(
    r"(?:^|_)(?:pad|padding|sos|bos|eos|eot|eod|unk|unknown|sep|cls|class|mask|start|end|stop|special|blank|image|video"
    r"|audio|placeholder|initializer|prefix|suffix|delimiter|first|last|next|per|max|min|num|n)_token$"
)
_SECRET_TEXT = re.compile(
    r"(?<=://)[^/\s:@]*:[^/\s]+(?=@)"  # user:password@host
    r"|\b(?:hf_[A-Za-z0-9]{30,}|sk-[\w-]{32,}|gh[pousr]_[A-Za-z0-9]{30,}|A[KS]IA[A-Z0-9]{16})\b"
    r"|\b(?:AIza[\w-]{35}|xox[abp]-[\w-]{20,})|(?<=hooks\.slack\.com/services/)[\w/]+"
)
# name=value and "name": "value", as in overrides, query strings and JSON.
_ASSIGNMENT = re.compile(r"""(?<![\w.-])(?P<name>[\w.-]+)(?:=|["']\s*:\s*)(?=(?P<value>"[^"]*"|'[^']*'|[^\s&,}]+))""")
_SIGNATURE = re.compile(r"(?i)(?:^|-)(?:sig|signature)$")


def is_secret_name(name: str) -> bool:
    """True for `--hf-token` or `wandbApiKey`, false for `--max-tokens` or `pad_token`."""
    words = re.sub(r"[^a-z0-9]+", "_", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower())
    return bool(_SECRET_NAME.search(words)) and not _VOCABULARY.search(words)


def redact_text(text: str) -> str:
    """Remove the credentials of URLs, well-known kinds of token, and values assigned to a secret name."""
    kept, position = [], 0
    for match in _ASSIGNMENT.finditer(text):
        secret = is_secret_name(match["name"]) or _SIGNATURE.search(match["name"])
        if secret and match.start() >= position and not text.startswith((SECRET, "${"), match.end()):
            kept += [text[position : match.end()], SECRET]
            position = match.end("value")
    return _SECRET_TEXT.sub(SECRET, "".join([*kept, text[position:]]))


def redact_command(arguments: Sequence[str]) -> list[str]:
    result = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        name, equals, value = argument.partition("=")
        if re.fullmatch(r"--?[\w.-]+", previous) and is_secret_name(previous) and not argument.startswith("--"):
            result.append(SECRET)
        elif equals and re.fullmatch(r"[+\w.-]+", name) and is_secret_name(name) and not value.startswith("${"):
            result.append(f"{name}={SECRET}")
        else:
            result.append(redact_text(argument))
    return result
