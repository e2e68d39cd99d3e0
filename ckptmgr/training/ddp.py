"""What DistributedDataParallel keeps outside its state dict, though the next step depends on it.

After its first backward pass it sorts the gradients into new buckets. A gradient's place in its bucket decides in
which order three or more ranks add it up, so a resumed run needs those buckets before its first step.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from ckptmgr.errors import OptionError
from ckptmgr.log import log


def _wrappers(model: nn.Module) -> list[Any]:
    many = torch.distributed.is_available() and torch.distributed.is_initialized()
    return [item for item in (model.modules() if many else [model]) if isinstance(item, DistributedDataParallel)]


def capture(model: nn.Module) -> list[dict[str, Any]]:
    wrappers = _wrappers(model)
    if any(ddp._join_config.enable for ddp in wrappers):
        raise OptionError("Join is not supported, since all ranks must reach each step. Give them as many batches.")
    return [
        {"ranks": ddp.process_group.size(), "syncs_buffers": ddp.require_forward_param_sync, "order": _order(ddp)}
        for ddp in wrappers
    ]


def _order(ddp: Any) -> list[int]:
    """The parameters by their place in the buckets of the next step. Empty if that is their initial place."""
    if ddp.process_group.size() <= 2 or not hasattr(ddp, "reducer"):
        return []
    if ddp.find_unused_parameters and not ddp.static_graph:
        return []
    if rebuilt := ddp._get_ddp_logging_data().get("rebuilt_per_bucket_param_indices"):
        return [int(index) for index in rebuilt.replace(",", " ").split()]
    ready_at = ddp.reducer.get_backward_stats()
    return sorted(range(len(ready_at)), key=ready_at.__getitem__) if any(ready_at) else []


def restore(model: nn.Module, states: Sequence[Mapping[str, Any]]) -> None:
    """A collective call on the wrappers' own groups."""
    for ddp, state in zip(_wrappers(model), states, strict=False):
        if state["ranks"] == ddp.process_group.size():
            ddp.require_forward_param_sync = state["syncs_buffers"]
            if state["order"] and not ddp._has_rebuilt_buckets:
                _rebuild_buckets(ddp, state["order"])


def _rebuild_buckets(ddp: Any, order: list[int]) -> None:
    """The reducer can only be shown an order, so it gets a backward pass of zeros."""
    parameters, sparse = ddp._build_params_for_reducer()
    if sorted(order) != list(range(len(parameters))) or (ddp.find_unused_parameters and not ddp.static_graph):
        return
    ddp._has_rebuilt_buckets = True
    if obstacle := _obstacle(ddp, parameters):
        if not torch.distributed.get_rank():
            log.warning("Not bit for bit: under %s, DDP adds up the first step's gradients in another order.", obstacle)
        return
    gradients = [parameter.grad for parameter in parameters]
    ddp.reducer.prepare_for_forward()
    ddp.reducer.prepare_for_backward([])
    for index in order:
        parameters[index].grad, zeros = None, torch.zeros_like(parameters[index])
        torch.autograd.backward(parameters[index], zeros.to_sparse(1) if sparse[index] else zeros)
    if ddp.require_manual_backward_finalization:
        ddp.finalize_backward()
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    ddp.reducer._rebuild_buckets()


def _obstacle(ddp: Any, parameters: list[Any]) -> str | None:
    """What would learn from that pass, or act on it."""
    if ddp.static_graph:
        return "static_graph=True"
    if any(getattr(hook, "__module__", None) != default_hooks.__name__ for hook, _ in ddp._comm_hooks):
        return "a communication hook"
    if any(p._post_accumulate_grad_hooks or hasattr(p, "_in_backward_optimizers") for p in parameters):
        return "hooks that act on gradients"
    return None
