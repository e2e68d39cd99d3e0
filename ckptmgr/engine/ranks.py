"""Agreement among ranks, over gloo groups of our own. With one process, each call is a plain function call."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ckptmgr.errors import CheckpointError, RankError

Value = TypeVar("Value")
Reply = TypeVar("Reply")
_TRAINING_TIMEOUT = 30 * 60.0  # torch's default: ranks may reach a step boundary far apart


class Channel:
    """An ordered conversation of all ranks with rank 0, for one thread at a time."""

    def __init__(self, timeout: float | None) -> None:
        """Without a timeout, the channel of a process on its own."""
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if timeout else (0, 1)
        # The group's own methods keep working if a script destroys its process groups while a save is in flight.
        self.group: Any = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout)) if timeout else None

    def exchange(self, value: Value, decide: Callable[[list[Value]], list[Reply]]) -> Reply:
        """Rank 0 turns everyone's value into everyone's reply. What it raises, every rank raises."""
        if self.rank:
            self._send(value, 0)
            reply: Reply | _Raised = self._receive(0)
            if isinstance(reply, _Raised):
                raise reply.error
            return reply
        try:
            values, lost = [value], None
            for rank in range(1, self.size):
                try:
                    values.append(self._receive(rank))
                except RankError as error:  # the others still wait to be heard
                    lost = lost or error
            if lost:
                raise lost
            replies = decide(values)
        except Exception as error:
            self._reply([_Raised(error)] * self.size)
            raise
        self._reply(replies)
        return replies[0]

    def _reply(self, replies: list[Any]) -> None:
        for rank in range(1, self.size):
            with suppress(RankError):  # the next exchange finds it gone
                self._send(replies[rank], rank)

    def agree(self, value: Value, decide: Callable[[list[Value]], Reply]) -> Reply:
        return self.exchange(value, lambda values: [decide(values)] * self.size)

    def lead(self, action: Callable[[], Reply]) -> Reply:
        """Act on rank 0 alone, and give every rank the result."""
        return self.agree(None, lambda _: action())

    def together(self, action: Callable[[], Reply]) -> Reply:
        """Act on every rank. If one raises, all do."""
        if self.size == 1:
            return action()
        try:
            result = action()
        except Exception as error:
            raise self.agree(_Raised(error), _first_error).error from None  # type: ignore[union-attr]
        if failure := self.agree(None, _first_error):
            raise failure.error
        return result

    def _send(self, value: object, rank: int) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        self._transfer(self.group.send, torch.tensor([len(data)], device="cpu"), rank)
        self._transfer(self.group.send, data, rank)

    def _receive(self, rank: int) -> Any:
        size = self._transfer(self.group.recv, torch.zeros(1, dtype=torch.int64, device="cpu"), rank)
        data = self._transfer(self.group.recv, torch.empty(int(size), dtype=torch.uint8, device="cpu"), rank)
        return pickle.loads(data.numpy().data)

    def _transfer(self, call: Any, tensor: torch.Tensor, rank: int) -> torch.Tensor:
        try:
            call([tensor], rank, 0).wait()
        except RuntimeError as error:
            raise RankError(f"Rank {rank} has died or does not answer: {error}") from error
        return tensor


class _Raised:
    """An error on its way to other ranks. Not every exception can be pickled, but ours can."""

    def __init__(self, error: Exception) -> None:
        self.error = error

    def __getstate__(self) -> dict[str, Exception]:
        ours = isinstance(self.error, CheckpointError)
        return {"error": self.error if ours else CheckpointError(f"{type(self.error).__name__}: {self.error}")}


def _first_error(results: list[Any]) -> _Raised | None:
    return next(filter(None, results), None)


class Ranks:
    """This process's place in the job. Every rank constructs it at the same point."""

    def __init__(self, write_timeout: float | None = None) -> None:
        """`write_timeout` is how long a rank's writer waits for the others'. Without it, act as a process alone."""
        many = write_timeout and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        self.training = Channel(_TRAINING_TIMEOUT if many else None)
        self.writing = Channel(write_timeout if many else None)
        self._votes = Channel(_TRAINING_TIMEOUT if many else None)
        self.rank, self.size = self.training.rank, self.training.size
        self._ballot: tuple[Any, torch.Tensor] | None = None

    def vote(self, wishes: list[int]) -> list[int]:
        """The maximum of each wish over all ranks, as of the call before, so that no rank waits for another."""
        if self.size == 1:
            return wishes
        result = self._count() or [0] * len(wishes)
        ballot = torch.tensor(wishes, device="cpu")
        self._ballot = self._votes.group.allreduce(ballot, dist.ReduceOp.MAX), ballot
        return result

    def _count(self) -> list[int] | None:
        if self._ballot is None:
            return None
        (work, ballot), self._ballot = self._ballot, None
        try:
            work.wait()
        except RuntimeError as error:
            raise RankError(f"A rank has died or does not answer: {error}") from error
        return ballot.tolist()

    def close(self) -> None:
        """Call once all ranks have finished with the channels."""
        with suppress(RankError):
            self._count()
        for channel in (self.training, self.writing, self._votes):
            if channel.group is not None and dist.is_initialized():
                with suppress(ValueError):  # it went with an earlier default group
                    dist.destroy_process_group(channel.group)
            channel.group = None
