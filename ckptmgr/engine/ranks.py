"""Agreement among ranks, over gloo groups of our own. With one process, each call is a plain function call."""

import pickle
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ckptmgr.engine.rendezvous import connect
from ckptmgr.errors import CheckpointError, RankError, listed

_TRAINING_TIMEOUT = 30 * 60.0  # torch's default: ranks may reach a step boundary far apart
_LEAD_TIMEOUT = 24 * 3600.0  # rank 0 may be publishing or fetching a large model
_HEAD = 256
"""The size of a message's first transfer, which holds its length and, for most messages, all of it."""
_WISHES = 8
_ON_EVERY_RANK = "Call save, wait, publish and close on every rank, and so too report within an epoch."
# If one were garbage, a forked loader worker might collect it, and wait for ever for threads that it does not have.
_open_channels: set[Channel] = set()


class Channel:
    """An ordered conversation of all ranks with rank 0, for one thread at a time."""

    def __init__(self, group: Any, timeout: float = _TRAINING_TIMEOUT) -> None:
        """Without a group, the channel of a process on its own."""
        self.group, self._timeout = group, timeout
        self.rank, self.size = (0, 1) if group is None else (int(group.rank()), int(group.size()))
        self._lost: dict[int, str] = {}
        if group is not None:
            _open_channels.add(self)

    def exchange[Value, Reply](
        self, value: Value, decide: Callable[[list[Value]], list[Reply]], *, timeout: float | None = None
    ) -> Reply:
        """Rank 0 turns everyone's value into everyone's reply. What it raises, every rank raises."""
        if self.size == 1:
            return decide([value])[0]
        if self.rank:
            self._send({0: (_caller(), value)})
            # Longer than rank 0 waits, so that it is rank 0 who names a silent rank.
            replies = self._receive([0], timeout or 1.1 * self._timeout)
            self._check_alive()
            if isinstance(reply := replies[0], _Raised):
                raise reply.error
            return reply  # type: ignore[no-any-return]
        others = range(1, self.size)
        try:
            messages = [(_caller(), value), *self._receive(others, self._timeout)]
            self._check_alive()
            _check_same_call([caller for caller, _ in messages])
            replies = decide([value for _, value in messages])
        except Exception as error:
            self._send(dict.fromkeys(others, _Raised(error)))
            raise
        self._send({rank: replies[rank] for rank in others})  # the next exchange finds whoever has gone meanwhile
        return replies[0]

    def agree[Value, Reply](self, value: Value, decide: Callable[[list[Value]], Reply]) -> Reply:
        return self.exchange(value, lambda values: [decide(values)] * self.size)

    def lead[Reply](self, action: Callable[[], Reply]) -> Reply:
        """Act on rank 0 alone, and give every rank the result."""
        return self.exchange(None, lambda _: [action()] * self.size, timeout=_LEAD_TIMEOUT)

    def together[Reply](self, action: Callable[[], Reply]) -> Reply:
        """Act on every rank. If one raises, all raise an error of the same kind."""
        if self.size == 1:
            return action()
        try:
            result = action()
        except Exception as error:
            self.agree(_Raised(error), _raise_first)
        self.agree(None, _raise_first)
        return result

    def close(self) -> None:
        """Whoever waits for this rank then finds it gone."""
        self.group = None
        _open_channels.discard(self)

    def _check_alive(self) -> None:
        if self._lost:
            cause = next(iter(self._lost.values()))
            raise RankError(f"Rank {listed(self._lost)} has died or does not answer: {cause}")

    def _send(self, values: Mapping[int, object]) -> None:
        distinct = {id(value): value for value in values.values()}
        packed = {key: _pack(value) for key, value in distinct.items()}
        messages = {rank: packed[id(value)] for rank, value in values.items()}
        for part in (0, 1):
            self._transfer("send", {rank: message[part] for rank, message in messages.items()}, self._timeout)

    def _receive(self, ranks: Iterable[int], timeout: float) -> list[Any]:
        """Nothing if a rank is lost. The others are still heard out, so that they can be told."""
        heads = {rank: bytearray(_HEAD) for rank in ranks}
        self._transfer("recv", heads, timeout)
        tails = {rank: bytearray(int.from_bytes(head[:8], "little")) for rank, head in heads.items()}
        self._transfer("recv", tails, timeout)
        return [] if self._lost else [pickle.loads(head[8:] + tails.pop(rank)) for rank, head in heads.items()]

    def _transfer(self, direction: str, buffers: Mapping[int, bytearray], timeout: float) -> None:
        """With all these ranks at once, so that the time does not grow by a round trip for each."""
        if (group := self.group) is None:
            raise RankError("This rank has closed its run.")
        started = {}
        for rank, buffer in buffers.items():
            if buffer and rank not in self._lost:
                try:
                    started[rank] = getattr(group, direction)([torch.frombuffer(buffer, dtype=torch.uint8)], rank, 0)
                except RuntimeError as error:
                    self._lost[rank] = str(error)
        for rank, work in started.items():
            try:
                work.wait(timedelta(seconds=timeout))
            except RuntimeError as error:
                self._lost[rank] = str(error)


def _pack(value: object) -> tuple[bytearray, bytearray]:
    data = memoryview(pickle.dumps(value))
    head, tail = data[: _HEAD - 8], data[_HEAD - 8 :]
    return bytearray((len(tail).to_bytes(8, "little") + head).ljust(_HEAD, b"\0")), bytearray(tail)


def _caller() -> str:
    """The function that wants this exchange. Ranks that make different calls would mistake each other's replies."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals is globals():
        frame = frame.f_back
    return frame.f_code.co_name


def _check_same_call(callers: list[str]) -> None:
    for rank, caller in enumerate(callers):
        if caller != callers[0]:
            raise RankError(f"Rank 0 is in {callers[0]} while rank {rank} is in {caller}. {_ON_EVERY_RANK}")


class _Raised:
    """An error on its way to other ranks. Not every exception can be pickled, but ours can."""

    def __init__(self, error: Exception) -> None:
        self.error = error

    @property
    def ours(self) -> CheckpointError:
        error = self.error
        return error if isinstance(error, CheckpointError) else CheckpointError(f"{type(error).__name__}: {error}")

    def __getstate__(self) -> dict[str, Exception]:
        return {"error": self.ours}


def _raise_first(results: list[Any]) -> None:
    failed = [rank for rank, result in enumerate(results) if result]
    if len(failed) == len(results):
        raise results[0].error
    if failed:
        error = results[failed[0]].ours
        raise type(error)(f"On rank {failed[0]}: {error}")


class Ranks:
    """This process's place in the job. Every rank constructs it at the same point."""

    def __init__(self, write_timeout: float | None = None) -> None:
        """`write_timeout` is how long a rank's writer waits for the others'. Without it, act as a process alone."""
        many = write_timeout and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        timeouts = (_TRAINING_TIMEOUT, write_timeout or 0, _TRAINING_TIMEOUT)
        self.training, self.writing, self._votes = map(
            Channel, connect(*timeouts) if many else [None] * 3, timeouts, strict=True
        )
        self.rank, self.size = self.training.rank, self.training.size
        self._ballot: tuple[Any, Tensor] | None = None
        self._tally = [0] * _WISHES

    def vote(self, wishes: list[int], *, urgent: bool = False) -> list[int]:
        """The maximum of each wish over all ranks, as of the call before, so that no rank waits for another.

        A rank that finds it `urgent` does wait. If all do, the first wish is as of this call.
        """
        if self.size == 1:
            return wishes
        self._count()
        tally = self._tally[: len(wishes)]
        self._cast([*wishes, not urgent], meeting=False)
        if urgent:
            self._count()
            if not self._tally[len(wishes)]:
                tally[0] = self._tally[0]
        return tally

    def meet(self) -> None:
        """Wait for all ranks. One that has only voted here, and gone on to train, is an error rather than a hang."""
        if self.size > 1:
            self._count()
            self._cast([], meeting=True)
            self._count()

    def _cast(self, wishes: list[int], *, meeting: bool) -> None:
        ballot = torch.tensor([meeting, not meeting, *wishes, *[0] * (_WISHES - len(wishes))], device="cpu")
        self._ballot = self._votes.group.allreduce(ballot, dist.ReduceOp.MAX), ballot

    def _count(self) -> None:
        if self._ballot is None:
            return
        (work, ballot), self._ballot = self._ballot, None
        try:
            work.wait()
        except RuntimeError as error:
            raise RankError(f"A rank has died or does not answer: {error}") from error
        some_meet, some_vote, *tally = ballot.tolist()
        if some_meet and some_vote:
            raise RankError(f"Some ranks have stopped to judge or save, and others train on. {_ON_EVERY_RANK}")
        if some_vote:
            self._tally = tally

    def close(self) -> None:
        """Call once all ranks have finished with the channels."""
        # The vote goes last: whoever has not cast it may be waiting on another channel, until that closes.
        self.training.close()
        self.writing.close()
        with suppress(RankError):
            self._count()
        self._votes.close()
