"""What a script may do to its state right after a save."""

import copy
import pickle

import torch
from support.training import Training


def moments(training):
    return [entry["exp_avg"] for entry in training.optimizer.state.values()]


def step_at_once(training):
    for parameter in training.model.parameters():
        parameter.grad = torch.ones_like(parameter)
    training.optimizer.step()
    training.ema.update()


def clip_weights(training):
    for parameter in training.model.parameters():
        parameter.data.clamp_(-0.01, 0.01)


def reload_optimizer(training):
    state = training.optimizer.state_dict()
    training.optimizer.load_state_dict(state)
    state["state"][0]["exp_avg"].data.zero_()


def load_other_state(training):
    other = Training(model=copy.deepcopy(training.model))
    other.step()
    training.optimizer.load_state_dict(other.optimizer.state_dict())
    step_at_once(training)


def swap_in_average(training):
    with training.ema.applied():
        for parameter in training.model.parameters():
            parameter.data.zero_()


def zero_through(find):
    """By way of NumPy, which leaves no trace in a tensor's version."""

    def change(training):
        for tensor in find(training):
            tensor.numpy().fill(0)

    return change


def first_entry(training):
    return training.optimizer.state[next(training.model.parameters())]


CHANGES = {
    "steps at once": step_at_once,
    "clips weights": clip_weights,
    "resets moments": zero_through(moments),
    "resets one entry": zero_through(lambda t: first_entry(t).values()),
    "resets by get": zero_through(lambda t: t.optimizer.state.get(next(t.model.parameters())).values()),
    "resets by items": zero_through(lambda t: [entry["exp_avg"] for _, entry in t.optimizer.state.items()]),
    "resets a shallow copy": zero_through(lambda t: [e["exp_avg"] for e in copy.copy(t.optimizer.state).values()]),
    "resets a state dict": zero_through(lambda t: t.optimizer.state_dict()["state"][0].values()),
    "replaces an entry": lambda t: first_entry(t).update(exp_avg=torch.ones_like(first_entry(t)["exp_avg"])),
    "clears the state": lambda t: (t.optimizer.state.clear(), step_at_once(t)),
    "pickles the optimizer": lambda t: (pickle.loads(pickle.dumps(t.optimizer.state)), step_at_once(t)),
    "reloads the optimizer": reload_optimizer,
    "loads another state": load_other_state,
    "swaps in the average": swap_in_average,
    "copies the average in": lambda t: t.model.load_state_dict(t.ema.state_dict()["ema"]),
    "changes the average": zero_through(lambda t: t.ema.state_dict()["ema"].values()),
    "loads an average": lambda t: t.ema.load_state_dict(Training(model=copy.deepcopy(t.model)).ema.state_dict()),
    "resets the average": lambda t: (t.ema.reset(), t.ema.update()),
}
