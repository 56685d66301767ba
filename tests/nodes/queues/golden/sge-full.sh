#!/bin/bash
#$ -N dasktrain-JOB
#$ -q gpu
#$ -l h_rt=48:00:00
#$ -cwd
#$ -j y
#$ -S /bin/bash
#$ -V
#$ -r n
#$ -pe smp 8
#$ -l a100=2
#$ -l s_rt=172795
#$ -l mem_free=3815M
#$ -A physics
PATH=${SGE_O_PATH:-$PATH}

dasktrain_check() { [ "$1" = 0 ] || { echo "this set-up line failed with status $1: $2" >&2; exit "$1"; }; }
cd '/a b'
dasktrain_check $? 'cd '"'"'/a b'"'"''
source env.sh
dasktrain_check $? 'source env.sh'
module load cuda  # it's needed
dasktrain_check $? 'module load cuda  # it'"'"'s needed'

exec '/my venv/bin/python' -P -m dasktrain.cli.job '/it'"'"'s a $run/join.json' \
    --job dasktrain-JOB --wait 600 --cpus "${NSLOTS:-1}" --gpus 2 --cards="${CUDA_VISIBLE_DEVICES:-${SGE_HGR_a100-}}"
