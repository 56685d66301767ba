#!/bin/bash
# Runs a master as a Slurm job. The pipeline's `queues` say which worker jobs it submits.
#
#     sbatch [OPTIONS] slurm-master.sh PIPELINE [OPTIONS OF dasktrain master]
#
# Submit it from a shell in which `dasktrain` is on the PATH. Shortly before its time limit the
# job requeues itself. After that, a preemption or a node failure, the run continues.
#SBATCH --job-name=dasktrain-master
#SBATCH --output=dasktrain-master-%j.log
#SBATCH --open-mode=append
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=1
#SBATCH --mem=4G
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
set -u

dasktrain master "$@" &
master=$!
trap 'scontrol requeue "$SLURM_JOB_ID"' USR1
trap 'kill -TERM "$master" 2>/dev/null' TERM

# A signal ends `wait` early, and the job has to last until the master has closed.
while kill -0 "$master" 2>/dev/null; do
    wait "$master"
done
wait "$master"
