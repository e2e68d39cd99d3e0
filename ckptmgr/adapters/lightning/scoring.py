"""The moment of a validation at which the module holds the weights that it scores.

Hooks may swap weights in before the batches and out after them. `validation_step` may do both, around its forward pass.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from ckptmgr.adapters.lightning.private import Internals
from ckptmgr.engine.tensors import have_same_bits, is_distributed, sample


@contextmanager
def holding_scored_weights(module: nn.Module, internals: Internals, hold: Callable[[], None]) -> Iterator[None]:
    """Calls `hold` at the first forward pass or, if that tells nothing, after the last batch."""
    trained = {name: item for name, item in module.named_parameters() if item.requires_grad}
    largest = max(trained, key=lambda name: trained[name].numel(), default="")
    # A transform that runs before the swap tells nothing, so only the modules around one weight are asked.
    owners = [largest[:end] for end, character in enumerate(largest) if character == "."]
    witnesses = {module, *map(module.get_submodule, owners)}
    first: list[Tensor] = []
    is_settled = False

    def before_forward(called: nn.Module, _: Any) -> None:
        nonlocal is_settled
        if torch.compiler.is_compiling() or called not in witnesses:
            return
        present = sample(trained[largest], 256).clone()
        if not first:
            first.append(present)
            hold()
            is_settled = True
        is_settled = is_settled and have_same_bits(first[0], present)  # the step may try two sets of weights

    def after_first_batch(step: Callable[..., Any], *arguments: Any) -> Any:
        with hook:
            return step(*arguments)

    def before_end_hooks(fire_hooks: Callable[[], Any]) -> Any:
        if not is_settled:
            hold()
        return fire_hooks()

    with ExitStack() as hook, internals.wrapping(val_batch=after_first_batch, val_end=before_end_hooks):
        # A sharded model holds other tensors in a forward pass, and a compiled one would be compiled again.
        if trained and not (is_distributed(trained[largest]) or any(map(_is_compiled, module.modules()))):
            hook.enter_context(register_module_forward_pre_hook(before_forward))
        yield


def _is_compiled(module: nn.Module) -> bool:
    attributes = vars(module)
    return "_orig_mod" in module._modules or any(map(attributes.get, ("_compiled_call_impl", "_compiler_ctx")))
