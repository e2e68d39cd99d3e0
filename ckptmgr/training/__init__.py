"""The parts of a training loop that a resume must put back: EMA, optimizers, random state and the data position."""
