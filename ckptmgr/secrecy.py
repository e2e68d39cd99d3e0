"""What a secret looks like: by its name, by its own form, and by its place in a text."""

import re
from collections.abc import Iterator
from functools import lru_cache

Span = tuple[int, int]

_SECRET_NAME = re.compile(
    r"(?:secrets?|passwords?|passwd|passphrase|credentials?|authorization"
    r"|(?:api|access|secret|private|auth)keys?|(?:api|access|auth|bearer|bot|hf|refresh|session)token"
    r"|(?:^|_)(?:pwd|o?auth|bearer|cookies?|jwt|token(?:_value)?|(?:api|access|auth)_tokens"
    r"|(?:api|access|secret|private|account|license|subscription|encryption|signing|auth|ssh|s3|aws|azure|gcp|google"
    r"|hf|wandb|comet|neptune|kaggle|roboflow|openai|anthropic|gemini)_keys?(?:_id)?"
    r"|(?:db|database|smtp|ftp|proxy|user|admin)_pass|(?:git|github|gitlab|gh)_pat|webhook(?:_url)?"
    r"|connection_string|storage_options))$"
)
# In language models a token is a piece of text.
_VOCABULARY = re.compile(
    r"(?:^|_)(?:pad|padding|[bes]os|eot|eod|[be]o[aiv]|unk|unknown|sep|cls|class|mask|start|end|stop|special|blank|image|video|audio"
    r"|placeholder|initializer|instance|trigger|prefix|suffix|delimiter|first|last|next|per|max|min|num|n|text"
    r"|lang|language|pool|pooling|readout|register)_token$"
)
# These names are as often ordinary, so the value decides.
_DOUBTFUL_NAME = re.compile(
    r"(?:keys?|token|pass(?:code)?|(?:^|_)(?:pat|pw|creds?|dsn|sas))$"
    r"|(?:password|secret|api_?key|credentials?)_(?!.*(?:name|path|file|dir|env|var|id|arn|type|provider)$)"
)
_LOOKUP_KEY = re.compile(
    r"(?:^|_)(?:monitor|metric|score|loss|sort|group|cache|primary|partition|object|state|dict|model|run|task|split"
    r"|data|dataset|column|input|output|source|target|label|image|text|caption|feature|stage|public)s?_keys?$"
)
_MARKER = re.compile(r"<\|?/?\w+\|?>|\[[A-Z]+\]|(?i:true|false|none|null)|\$\{[^,]*\}")
"""A token of a vocabulary, a switch, or a reference. After a comma would come a default, which may be the secret."""

_SECRET_FORM = re.compile(
    r"(?<=://)[^/\s:@]*:[^/\s]+(?=@)"  # user:password@host
    r"|(?<=://)(?<!file://)[\w.%+-]*:(?!\d+/|//)[^\s@\"',]{1,256}+(?=@[\w\[])"  # with a slash, and not a port
    r"|\b(?:hf_[A-Za-z0-9]{30,}|sk-[\w-]{32,}|gh[pousr]_[A-Za-z0-9]{30,}|A[KS]IA[A-Z0-9]{16})\b"
    r"|\b(?:AIza[\w-]{35}|(?:xox[abp]-|glpat-|github_pat_)[\w-]{20,}|(?<!-)eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*)"
    r"|(?:(?<=hooks\.slack\.com/services/)|(?<=/api/webhooks/))[\w/-]+"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[\s\S]+?(?:-----END [A-Z ]{0,20}PRIVATE KEY-----|\Z)"
)
_LONE_USER = re.compile(r"(?:https?://|\bBearer )((?<=/)[^/\s:@]+(?=@)|(?<= )[\w+/=.~-]+)")
# Most services put a short prefix before a random string.
_PREFIXED = re.compile(r"(?<![\w/.-])(?:[a-z][a-z0-9]{1,9}[_-]){1,3}([A-Za-z0-9]{24,})[\w-]*+(?![/.]\w)")
_PARTS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")

# name=value, "name": "value" and --name value, as in overrides, query strings, JSON and commands.
_ASSIGNMENT = re.compile(r"""(?<![\w.-])(?:(?P<option>--[\w.-]++) +(?!-)|([\w.-]++)(?:=|["']\s*:\s*))""")
_VALUE = re.compile(r""""[^"]*"|'[^']*'|\$\{[^\s}]*\}|[^\s&,}]+""")
# Name: value, as in a header or YAML.
_FIELD = re.compile(r"""(?m)(?:^[ \t]*|["'=])([\w-]++):(?!/) *+(?i:(?:bearer|basic|token) +)?+([^"'\n]+)""")
_DEFAULT = re.compile(r"\$\{oc\.env:(\w+), *([^{}]+)\}")
_SIGNATURE = re.compile(r"(?i)(?:^|-)(?:sig|signature)$")


def is_secret_name(name: str) -> bool:
    """True for `--hf-token` or `wandbApiKey`, false for `--max-tokens` or `pad_token`."""
    return _classify(name)[0]


def is_named_secret(name: str, value: object) -> bool:
    """Whether the name makes all of this value a secret: `groq_key="x7Kq2..."`, but not `key="image"`."""
    certain, doubtful = _classify(name)
    if type(value) is int:  # YAML takes a password of digits for a number. A token's number is its id
        return certain and value >= 1000 and not _words(name).endswith(("token", "tokens"))
    if not isinstance(value, str) or not value or not (certain or doubtful) or _MARKER.fullmatch(value):
        return False
    # A key that is somebody's, unlike a bare one, may be a phrase.
    return certain or _is_credential(value, may_be_phrase=_words(name).lstrip("_").endswith("_key"))


def secret_spans(text: str) -> Iterator[Span]:
    """They may overlap."""
    yield from (match.span() for match in _SECRET_FORM.finditer(text))
    yield from (match.span(1) for match in _LONE_USER.finditer(text) if _is_credential(match[1]))
    yield from (match.span() for match in _PREFIXED.finditer(text) if _is_scrambled(match[1]))
    named = [*_FIELD.finditer(text), *_DEFAULT.finditer(text)]
    yield from (match.span(2) for match in named if is_named_secret(match[1], match[2].strip(" \r\"'")))
    position = 0
    for match in _ASSIGNMENT.finditer(text):
        name = match["option"] or match[2]
        signs = _SIGNATURE.search(name)
        if match.start() < position or not (signs or any(_classify(name))):
            continue
        if value := _VALUE.match(text, match.end()):
            position = value.end()
            is_prose = match["option"] and value[0].isalpha() and len(value[0]) < 8  # "--storage-options takes JSON"
            if (signs or is_named_secret(name, value[0].strip("\"'"))) and not is_prose:
                yield value.span()


def _words(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name[-64:]).lower()).rstrip("_0123456789")


@lru_cache(1 << 14)
def _classify(name: str) -> tuple[bool, bool]:
    """Whether the name is that of a secret, and whether it may be."""
    words = _words(name)
    if _VOCABULARY.search(words) or _LOOKUP_KEY.search(words):
        return False, False
    return bool(_SECRET_NAME.search(words)), bool(_DOUBTFUL_NAME.search(words))


def _is_credential(value: str, *, may_be_phrase: bool = False) -> bool:
    """False for what people call things: `image`, `pixel_values`, `val/mAP50-95`, `data/train.tar`."""
    if len(value) < 8 or re.search(r"[\s()\[\]{}<>]|://", value):
        return False
    has_dashes = len(value) >= 12 and "-" in value and not re.search(r"/|\.[a-z]+$", value)
    if has_dashes and (may_be_phrase or not re.fullmatch(r"[a-z]+\d{0,3}(?:[-_](?:[a-z]+\d{0,3}|\d{1,3}))+", value)):
        return True
    pieces = re.split(r"[_./\\:@~-]", value)
    return any(
        (piece and not piece.isalnum())
        or len(piece) > 24
        or (len(piece) >= 12 and re.search(r"\d", piece))
        or (len(piece) >= 8 and len(piece) < 2.5 * len(_PARTS.findall(piece)))
        for piece in pieces
    )


def _is_scrambled(text: str) -> bool:
    """Random letters change case far more often than those of `Wav2Vec2ForCTC`. A hash has only one case."""
    return not text.islower() and not text.isupper() and len(text) < 2.8 * len(_PARTS.findall(text))
