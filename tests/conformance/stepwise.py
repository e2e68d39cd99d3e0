"""Runs with one step and one score in each epoch."""

from support.data import Points, shuffled
from support.faults import train


def one_batch():
    return shuffled(Points(4))


def stepwise(api, run, scores, **arguments):
    """Returns the weights after each step that it trained. There is no average unless `ema` is given."""
    history = {}
    on = {"stepped": lambda step, job: history.update({step: job.weights()}), **arguments.pop("on", {})}
    train(api, run, len(scores), **{"scores": scores, "loader": one_batch, "ema": None, "on": on, **arguments})
    return history


def of_the_network(weights):
    """An adapter whose model holds the network stores its weights under `net.`."""
    return {name.removeprefix("net."): tensor for name, tensor in weights.items()}
