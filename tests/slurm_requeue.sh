#!/bin/bash
# Start a throwaway single-node SLURM on loopback, submit the shipped job with two ranks, requeue it while it
# fine-tunes, and check that it finishes. Needs root, Debian's slurm-wlm and munge, and `rcnn` on the PATH.
set -euo pipefail
script=$(realpath "$(dirname "$0")/../conf/cluster/train.sbatch")
work=$(mktemp -d)
cd "$work"
chmod 755 .
mkdir state spool
export SLURM_CONF=$work/slurm.conf
cat >slurm.conf <<CONF
ClusterName=loopback
SlurmctldHost=$(hostname -s)(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmctldPort=16817
SlurmdPort=16818
SlurmUser=root
AuthInfo=socket=$work/munge.socket,cred_expire=5
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=2
SlurmdParameters=config_overrides
MpiDefault=none
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=ALL Default=YES State=UP
CONF

wait_for() {
    for _ in $(seq 1200); do
        eval "$1" 2>/dev/null && return
        sleep 0.25
    done
    echo "Gave up waiting for: $1. The logs are in $work." >&2
    exit 1
}

trap 'scancel --user=root || true; kill $(jobs -p)' EXIT
mungekey --create --keyfile=munge.key
munged --foreground --force --key-file="$work/munge.key" --socket="$work/munge.socket" \
    --pid-file="$work/munged.pid" --seed-file="$work/munged.seed" 2>munged.log &
wait_for '[ -S munge.socket ]'
slurmctld -D >slurmctld.log 2>&1 &
slurmd -D >slurmd.log 2>&1 &
wait_for 'sinfo --noheader | grep -q idle'

job=$(sbatch --parsable --ntasks-per-node=2 --cpus-per-task=1 --output=job.log "$script" \
    run_dir=run cache_dir=cache trainer.accelerator=cpu data.reader.train=21 data.reader.test=9 \
    backbone.crop_size=32 proposals.limit=60 finetune.steps=40 finetune.checkpoint_every=5)
wait_for 'ls run/checkpoints/*.ckpt >/dev/null'
scancel --batch --signal=USR1 "$job"  # what SLURM sends before the time limit
wait_for "scontrol show job $job | grep -qE 'JobState=(COMPLETED|FAILED)'"

tr '\r' '\n' <job.log | grep -v '^Training'
scontrol show job "$job" | grep 'JobState=COMPLETED'
scontrol show job "$job" | grep 'Restarts=1'
test -f run/metrics.json
echo "Requeued and finished. The logs are in $work."
