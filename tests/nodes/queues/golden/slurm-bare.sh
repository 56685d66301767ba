#!/bin/bash
#SBATCH -J dasktrain-JOB
#SBATCH -p cpu
#SBATCH -n 1
#SBATCH --cpus-per-task=1
#SBATCH --no-requeue
#SBATCH --signal=B:TERM@5

exec '/my venv/bin/python' -P -m dasktrain.cli.job '/it'"'"'s a $run/join.json' \
    --job dasktrain-JOB --wait 600 --cpus "${SLURM_CPUS_PER_TASK:-1}"
