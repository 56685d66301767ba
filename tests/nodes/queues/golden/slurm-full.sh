#!/bin/bash
#SBATCH -J dasktrain-JOB
#SBATCH -p gpu
#SBATCH -n 1
#SBATCH --cpus-per-task=8
#SBATCH --mem=30G
#SBATCH -t 48:00:00
#SBATCH --gres=a100:2
#SBATCH --no-requeue
#SBATCH --signal=B:TERM@5
#SBATCH -A physics

dasktrain_check() { [ "$1" = 0 ] || { echo "this set-up line failed with status $1: $2" >&2; exit "$1"; }; }
cd '/a b'
dasktrain_check $? 'cd '"'"'/a b'"'"''
source env.sh
dasktrain_check $? 'source env.sh'
module load cuda  # it's needed
dasktrain_check $? 'module load cuda  # it'"'"'s needed'

exec '/my venv/bin/python' -P -m dasktrain.cli.job '/it'"'"'s a $run/join.json' \
    --job dasktrain-JOB --wait 600 --cpus "${SLURM_CPUS_PER_TASK:-1}" --gpus 2 --cards="${CUDA_VISIBLE_DEVICES-}"
