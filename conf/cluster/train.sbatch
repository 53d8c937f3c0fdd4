#!/bin/bash
# sbatch [SBATCH OPTIONS] conf/cluster/train.sbatch [OVERRIDES]
# Submit it from an environment where `rcnn` is on the PATH, with one task for each GPU, for example:
#   sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 conf/cluster/train.sbatch experiment=paper
#SBATCH --job-name=rcnn
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -u

# Shortly before the time limit, go back into the queue. The same command then resumes, whatever the stage.
# This shell takes the signal because Lightning's own handler is only installed during fine-tuning.
trap 'echo "Requeueing job $SLURM_JOB_ID"; scontrol requeue "$SLURM_JOB_ID"; wait' USR1

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 rcnn train trainer=ddp "$@" &
wait $!
