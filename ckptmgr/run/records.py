"""The JSON records of a run, and the envelope that checks them. docs/reference/format.md describes each field."""

from enum import StrEnum
from typing import Annotated, Any, Literal

import msgspec
import xxhash

from ckptmgr.errors import DamagedError, FormatError
from ckptmgr.storage import Bytes, Store

FORMAT = 2
MANIFEST = "manifest.json"
FILES = "files.json"
TENSORS = "tensors.json"
CHUNK = 4 << 20
MAX_RECORD_BYTES = 16 << 20
MAX_FILE_BYTES = 1 << 30

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
FileName = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9_.-]{0,199}\Z")]
Order = tuple[Count, Count]
"""A checkpoint's place in its run: the writer's generation, then that writer's count of attempts."""
Lineage = dict[int, int]
"""The history that led here: for each earlier generation, the last of its attempts that counts."""
Mode = Literal["min", "max"]
WeightSet = Literal["live", "ema", "scored", "final"]
"""The last two are stored as `scored`: what the script had in place for its score, or ended with unscored."""
Number = float | Literal["nan", "inf", "-inf"]


class Reason(StrEnum):
    """Why a checkpoint was saved."""

    EPOCH = "epoch"
    STEP = "step"
    CLOCK = "clock"
    BEST = "best"
    WITHIN_A_STEP = "best, within a step"
    """It had to be saved in the middle of a step, so a resume from it is not exact."""
    REQUEST = "request"
    SIGNAL = "signal"
    END = "end"
    RETRY = "retry"
    MONITOR = "monitor"
    IMPORT = "import"


class Ending(StrEnum):
    """Why a writer stopped."""

    FINISHED = "finished"
    STOPPED_EARLY = "stopped early"
    MAX_TIME = "max_time"
    SIGNAL = "signal"
    CLOSED = "closed"
    DIVERGED = "diverged"
    ERROR = "error"


class File(msgspec.Struct, frozen=True):
    name: FileName
    size: Annotated[int, msgspec.Meta(ge=0, le=MAX_FILE_BYTES)]
    hashes: tuple[str, ...]

    def __post_init__(self) -> None:
        if len(self.hashes) != -(-self.size // CHUNK):
            raise ValueError(f"{self.name} does not have one hash for each chunk")

    @classmethod
    def of(cls, name: str, data: Bytes) -> File:
        return cls(name, len(data), hash_chunks(data))

    def matches(self, data: Bytes, start: int, stop: int) -> bool:
        """Whether these are its bytes, over a range of whole chunks."""
        return len(data) == stop - start and hash_chunks(data) == self.hashes[start // CHUNK : -(-stop // CHUNK)]


class Best(msgspec.Struct, frozen=True):
    value: float
    step: Count
    epoch: int
    """The epoch that earned it, counted from 1."""
    order: Order | None
    """None if it was inherited from a source that no longer held those weights."""


class RunSummary(msgspec.Struct, frozen=True, kw_only=True):
    """How far a run has come, and how well it has done."""

    step: Count = 0
    epoch: int = -1
    """The last finished epoch, counted from 0."""
    metrics: dict[str, Number] = {}
    weights: WeightSet = "live"
    """The set that `metrics` scored, which is the one to release."""
    monitor: str | None = None
    mode: Mode | None = None
    scored: bool = False
    """Whether `monitor` has been reported in this run."""
    best: Best | None = None


class Manifest(RunSummary, frozen=True, kw_only=True):
    format: int = FORMAT
    run: str
    name: FileName
    order: Order
    parent: str | None = None
    """The digest of the checkpoint before this one, or of the one that the run was started from."""
    lineage: Lineage = {}
    requests: tuple[str, ...] = ()
    """The choices of a starting point that this run has already carried out."""
    created: float
    reason: str
    diverged: bool = False
    world_size: Annotated[int, msgspec.Meta(ge=1)] = 1
    size: Count
    files: File


class Launch(msgspec.Struct, frozen=True):
    command: tuple[str, ...]
    """Empty if the run was started interactively."""
    directory: str
    ordinal: int
    """How many runs the script had opened before this one."""
    named: str | None
    """The run directory that the script asked for."""
    process: str = ""
    """The name that multiprocessing gave the trainer's process, if it started it, and not as a rank."""


class Start(msgspec.Struct, frozen=True, kw_only=True):
    """Where one writer took the run up."""

    format: int = FORMAT
    run: str
    generation: Count
    created: float
    step: Count = 0
    parent: str | None = None
    lineage: Lineage = {}
    requests: tuple[str, ...] = ()
    launch: Launch | None = None
    keep_last: Count = 2
    keep_best: Count = 1
    keep_every_steps: Count | None = None


class Event(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One line of a run's history, which outlives the checkpoints."""

    kind: Literal["save", "score", "end"]
    order: Order
    created: float
    step: int
    reason: str = ""
    metrics: dict[str, Number] = {}
    best: bool = False
    stall: float = 0.0
    seconds: float = 0.0
    size: int = 0
    written: int = 0


class _Envelope(msgspec.Struct):
    xxh3_128: str
    record: msgspec.Raw


def digest(data: Bytes | msgspec.Raw) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def hash_chunks(data: Bytes) -> tuple[str, ...]:
    view = memoryview(data)
    return tuple(digest(view[start : start + CHUNK]) for start in range(0, len(view), CHUNK))


def to_numbers(metrics: dict[str, float]) -> dict[str, Number]:
    """JSON has no NaN or infinity."""
    numbers: dict[str, Any] = {key: value if value - value == 0 else repr(value) for key, value in metrics.items()}
    return numbers


def seal(record: object) -> bytes:
    body = msgspec.json.encode(record)
    return msgspec.json.encode(_Envelope(digest(body), msgspec.Raw(body)))


def unseal[Record](data: Bytes, kind: type[Record], where: str) -> Record:
    if len(data) > MAX_RECORD_BYTES:
        raise DamagedError(f"{where} is larger than the {MAX_RECORD_BYTES >> 20} MiB that such a record may be")
    envelope = parse(data, _Envelope, where)
    version = parse(envelope.record, _Versioned, where).format
    newer = f"is in format {version}, and this ckptmgr reads up to format {FORMAT}"
    if digest(envelope.record) != envelope.xxh3_128:
        raise DamagedError(f"{where} does not match its checksum" + (f" (it {newer})" if version > FORMAT else ""))
    if version > FORMAT:
        raise FormatError(f"{where} {newer}. Upgrade ckptmgr.")
    return parse(envelope.record, kind, where)


def read_sealed[Record](store: Store, name: str, kind: type[Record]) -> Record:
    return unseal(store.read(name, 0, MAX_RECORD_BYTES + 1), kind, f"{store}/{name}")


def parse[Record](data: Bytes | msgspec.Raw, kind: type[Record], where: str) -> Record:
    try:
        return msgspec.json.decode(data, type=kind)
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"{where} is not valid: {error}") from error


class _Versioned(msgspec.Struct):
    format: int = FORMAT
