#!/bin/bash
#$ -N dasktrain-JOB
#$ -q cpu
#$ -cwd
#$ -j y
#$ -S /bin/bash
#$ -V
#$ -r n
#$ -w e
PATH=${SGE_O_PATH:-$PATH}

exec '/my venv/bin/python' -P -m dasktrain.cli.job '/it'"'"'s a $run/join.json' \
    --job dasktrain-JOB --wait 600 --cpus "${NSLOTS:-1}"
