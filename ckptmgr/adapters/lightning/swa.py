"""`StochasticWeightAveraging`, which swaps the scheduler part-way and the weights at the end."""

from typing import Any

from lightning.pytorch.callbacks import StochasticWeightAveraging

from ckptmgr.adapters.lightning.private import Internals
from ckptmgr.engine.weights import Weights


def averager(trainer: Any) -> Any:
    return next((item for item in trainer.callbacks if isinstance(item, StochasticWeightAveraging)), None)


def resume_scheduler(trainer: Any, internals: Internals) -> None:
    """It would make its scheduler at the next epoch's start, which changes the rate. Made now, that is restored."""
    swa = averager(trainer)
    if swa and swa._scheduler_state is not None:
        with internals.at_epoch(swa._latest_update_epoch):  # that epoch is in the average, and is not added again
            swa.on_train_epoch_start(trainer, trainer.lightning_module)


def final_weights(trainer: Any, weights: Weights) -> dict[str, Any] | None:
    """Those that it leaves in the module when training ends."""
    swa, live = averager(trainer), weights.live()
    if swa is None or swa._latest_update_epoch < 0:
        return None
    if trainer.current_epoch - 1 > swa.swa_end:  # an extra epoch has fitted batch norm to the average
        return live
    if trainer.current_epoch - 1 < swa.swa_end and swa._max_epochs != -1:
        return None
    pairs = zip(trainer.lightning_module.parameters(), swa._average_model.parameters(), strict=True)
    averages = {id(own): average.detach() for own, average in pairs}
    return {name: averages.get(id(value), value) for name, value in live.items()}
