# A job that may lose its machine, disk included, at any moment. Start the same command again, anywhere: it continues
# from the newest good checkpoint on either side. SIGTERM and SLURM's warning signal save at the next step.
#
#   JOB=exp MIRROR=s3://my-bucket/runs python train.py

directory: ${oc.env:SCRATCH,runs}/${oc.env:JOB}
mirror: ${oc.env:MIRROR}/${oc.env:JOB}

every_minutes: 3        # About the most that a kill without warning costs, plus one upload.
keep_last: 2
retry_minutes: 30
