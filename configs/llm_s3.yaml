# Fine-tuning a language model, saved by steps straight to S3. Needs the extra [s3].
# Keys come from where AWS clients look for them: the environment, a profile or the machine's role.
#
#   BUCKET=my-bucket python train.py
#   CheckpointManager.from_config("configs/llm_s3.yaml", model=model, optimizer=optimizer, scheduler=scheduler)

directory: s3://${oc.env:BUCKET}/finetunes/${oc.env:EXPERIMENT,baseline}
monitor: val/loss

every_epochs: null      # An epoch takes days.
every_steps: 500
every_minutes: 30

keep_last: 2
keep_best: 1
keep_every_steps: 5000  # Milestones to evaluate later.

max_staging_bytes: 32e9 # A larger state is streamed through this much host memory.
retry_minutes: 60       # Train on through an outage of up to an hour.
