#!/bin/bash
# Start a throwaway SLURM of two nodes on loopback, and run real jobs on it:
#   1. the shipped script with two ranks, as one task of a job array, which is requeued while it fine-tunes;
#   2. seven tasks on two nodes, inside a job named bash;
#   3. two tasks that are not ranks: refused, unless each is a sweep's agent.
# Needs root, Debian's slurm-wlm and munge, and `rcnn` on the PATH.
set -euo pipefail
script=$(realpath "$(dirname "$0")/../conf/cluster/train.sbatch")
work=$(mktemp -d)
cd "$work"
chmod 755 .
nodes=(one two)
mkdir state "${nodes[@]/#/spool-}"
export SLURM_CONF=$work/slurm.conf
export MASTER_ADDR=127.0.0.1  # these nodes' names do not resolve
cat >slurm.conf <<CONF
ClusterName=loopback
SlurmctldHost=$(hostname -s)(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmctldPort=16817
SlurmUser=root
AuthInfo=socket=$work/munge.socket,cred_expire=20
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool-%n
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=2
SlurmdParameters=config_overrides
MpiDefault=none
NodeName=${nodes[0]} NodeHostname=localhost NodeAddr=127.0.0.1 Port=16818 CPUs=4
NodeName=${nodes[1]} NodeHostname=localhost NodeAddr=127.0.0.1 Port=16819 CPUs=4
PartitionName=main Nodes=ALL Default=YES State=UP
CONF

wait_for() {
    for _ in $(seq 900); do
        eval "$1" 2>/dev/null && return
        for daemon in "${daemons[@]}"; do kill -0 "$daemon" || break 2; done
        sleep 1
    done
    echo "Gave up waiting for: $1. The logs are in $work." >&2
    exit 1
}

trap 'scancel --user=root || true; kill "${daemons[@]}"' EXIT
mungekey --create --keyfile=munge.key
munged --foreground --force --key-file="$work/munge.key" --socket="$work/munge.socket" \
    --pid-file="$work/munged.pid" --seed-file="$work/munged.seed" 2>munged.log &
daemons=($!)
wait_for '[ -S munge.socket ]'
slurmctld -D >slurmctld.log 2>&1 &
daemons+=($!)
for node in "${nodes[@]}"; do
    slurmd -D -N "$node" >"slurmd-$node.log" 2>&1 &
    daemons+=($!)
done
wait_for '[ "$(sinfo --noheader --states=idle --format=%D)" = 2 ]'

small=(cache_dir=cache trainer.accelerator=cpu data.reader.train=21 data.reader.test=9 report.pictures=1
    backbone.crop_size=32 "backbone.stages=[2]" backbone.head_width=64 proposals.size=128 proposals.limit=60)

echo "1. A job array"
array=$(sbatch --parsable --array=0-1 --ntasks=2 --cpus-per-task=1 --output=array-%a.log "$script" "${small[@]}" \
    'run_dir=array-${oc.env:SLURM_ARRAY_TASK_ID}' 'seed=${oc.decode:${oc.env:SLURM_ARRAY_TASK_ID}}' \
    finetune.steps=40 finetune.checkpoint_every=5)
wait_for 'ls array-1/checkpoints/*.ckpt >/dev/null'
scancel --batch --signal=USR1 "${array}_1"  # what SLURM sends before the time limit
wait_for '[ -z "$(squeue --noheader)" ]'
tr '\r' '\n' <array-1.log | grep -v '^Training'
for task in 0 1; do
    scontrol show job "${array}_$task" | grep JobState=COMPLETED
    scontrol show job "${array}_$task" | grep "Restarts=$task"
    test -f "array-$task/metrics.json"
done

echo "2. Seven tasks on two nodes"
salloc --job-name=bash --nodes=2 --ntasks=7 srun rcnn train "${small[@]}" trainer=ddp run_dir=seven finetune.steps=3 |
    tee seven.log
grep -q "Ranks: 7, on 2 node" seven.log
test -f seven/metrics.json

echo "3. Tasks that are not ranks"
if srun --ntasks=2 rcnn train "${small[@]}" run_dir=refused 2>refused.log; then exit 1; fi
grep "need trainer=ddp" refused.log
WANDB_SWEEP_ID=sweep srun --ntasks=2 rcnn train "${small[@]}" finetune.steps=3 'run_dir=agent-${oc.env:SLURM_PROCID}'
cmp agent-0/metrics.json agent-1/metrics.json
echo "All jobs did as they should. The logs are in $work."
