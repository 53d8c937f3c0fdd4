#!/bin/bash
# sbatch [SBATCH OPTIONS] conf/cluster/train.sbatch [OVERRIDES]
# Submit it from an environment where `rcnn` is on the PATH, with one task for each GPU, for example:
#   sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 conf/cluster/train.sbatch experiment=paper
#SBATCH --job-name=rcnn
#SBATCH --nodes=1
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -u

# One task of a job array has the array's own id, by which all of its tasks would be requeued.
job=$SLURM_JOB_ID
if [ -n "${SLURM_ARRAY_JOB_ID:-}" ]; then
    job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
fi

# Shortly before the time limit, go back into the queue. The same command then resumes, whatever the stage.
trap 'echo "Requeueing job $job"; scontrol requeue "$job"; wait' USR1

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 rcnn train trainer=ddp "$@" &
wait $!
