# Every option at its default. docs/reference/options.md has the details.
#
#   CheckpointManager.from_config("configs/default.yaml", "directory=runs/exp", model=model, optimizer=optimizer)
#   LibreCheckpoint.from_config("configs/default.yaml", "keep_last=5")

# A path or an fsspec URL. Naming one asks for auto-resume. Only the callback can do without.
directory: null

# What "best" means. Unset: the first reported of metrics/mAP50-95, val_loss and val/loss.
monitor: null
mode: null              # min or max. May be left out where the name makes it certain.

# When to save. So do a new best, a stop signal and the end of training. null turns a rule off.
every_epochs: 1
every_steps: null
every_minutes: 10

# What to keep: the union of the three. The newest and the best stay whatever these say.
keep_last: 2
keep_best: 1
keep_every_steps: null

# Where to start.
resume: auto            # Or never, best, a step, or a source.
allow_changes: null     # Keys that may differ from the run being resumed, or true for all.
init_from: null         # A source whose weights alone start a new run.
on_divergence: stop     # Raise when the weights stay NaN or infinite. `warn` trains on.
allow_pickle: false     # Lets a foreign file run the code in it.

# What is stored beside the weights.
metadata: null          # Goes into releases: LibreYOLO's schema v1.0, or keys of your own.
config: null            # The training config. Its ${...} are stored as written, and its secrets not at all.

# Speed and storage.
max_staging_bytes: null # Host memory for saving. Unset: chosen from what is free.
overlap: null           # Copy optimizer and EMA state behind the next step. Unset: chosen by the device.
retry_minutes: 15       # How long saves may fail before training stops with an error.
mirror: null            # A second location, filled in the background.
storage_options: null   # For fsspec. Never stored.

# For LibreCheckpoint only:
# ema: null             # A decay, or {decay: 0.9998, tau: 2000}.
# network: null         # The submodule to release.
# publish: true         # Release the best weights at the end of a finished fit.
