#!/bin/bash
# Runs a master and its workers inside one Slurm allocation, for a pipeline without `queues`.
#
#     sbatch [OPTIONS] slurm-allocation.sh PIPELINE RUN [OPTIONS OF dasktrain master]
#     sbatch --nodes=4 --cpus-per-task=16 --gres=gpu:4 slurm-allocation.sh pipeline.yaml runs/big
#
# Submit it from a shell in which `dasktrain` is on the PATH. Each task of the job is a worker,
# and every node has to see RUN. If the time runs out, the same command continues the run.
#SBATCH --job-name=dasktrain
#SBATCH --output=dasktrain-%j.log
#SBATCH --open-mode=append
#SBATCH --ntasks-per-node=1
#SBATCH --time=04:00:00
#SBATCH --requeue
set -u
[ $# -ge 2 ] || { echo "usage: sbatch slurm-allocation.sh PIPELINE RUN [OPTIONS]" >&2; exit 2; }
pipeline=$1 run=$2
shift 2

dasktrain master "$pipeline" --out "$run" "$@" &
master=$!

# Cores and GPUs are given explicitly, as not every site hides the rest of a node from a job.
cores=${SLURM_CPUS_PER_TASK:-1}
srun --cpus-per-task="$cores" --kill-on-bad-exit=0 --wait=0 bash -c \
    'exec dasktrain worker "$1" --cpus "$2" --gpu-ids "${CUDA_VISIBLE_DEVICES-}"' \
    worker "$run/join.json" "$cores" &
workers=$!

# Stop the master if no worker is left, unless the run has ended: then the workers leave first.
(
    while kill -0 "$workers" 2>/dev/null; do sleep 1; done
    # The join file may still be that of an earlier master, so it is read until this one has gone.
    while grep -qs '"ended": true' "$run/join.json" && kill -0 "$master" 2>/dev/null; do sleep 1; done
    kill -TERM "$master" 2>/dev/null && echo "no worker is left, so the master is stopped" >&2
) &
trap 'kill -TERM "$master" 2>/dev/null' TERM
while kill -0 "$master" 2>/dev/null; do
    wait "$master"
done
wait "$master"
status=$?
kill -TERM "$workers" 2>/dev/null
wait
exit "$status"
