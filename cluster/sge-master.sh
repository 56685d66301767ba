#!/bin/bash
# Runs a master as a Grid Engine job. The pipeline's `queues` say which worker jobs it submits.
#
#     qsub [OPTIONS] sge-master.sh PIPELINE [OPTIONS OF dasktrain master]
#
# Submit it from a shell in which `dasktrain` is on the PATH, to a queue whose hosts may submit
# jobs. If Grid Engine reruns it, or you submit it again, the run continues and takes over the
# worker jobs that are still there.
#$ -N dasktrain-master
#$ -S /bin/bash
#$ -V
#$ -cwd
#$ -j y
#$ -o dasktrain-master-$JOB_ID.log
#$ -l h_rt=24:00:00
#$ -r y

# This is a login shell, whose profile resets the PATH that -V has passed.
PATH=${SGE_O_PATH:-$PATH}
exec dasktrain master "$@"
