#!/bin/bash
# Runs `accelerate launch ARGUMENTS...` on every node of the allocation. The two .sbatch scripts call it.
# Before the time limit, and on pre-emption, the trainer saves and the job requeues itself.
set -uo pipefail

if [[ $# -eq 0 ]]; then
    echo "usage: sbatch SCRIPT.sbatch [--config_file CONFIG] (RECIPE.py | -m mtrobust train) ARGUMENTS..." >&2
    exit 2
fi

fail() {
    echo "mtrobust: error: $1" >&2
    exit 1
}

for program in scontrol squeue srun python accelerate; do
    command -v "$program" > /dev/null || fail "$program is not on this node's PATH"
done

# The stop file must be on a file system that the nodes share. It stops a trainer that is still starting,
# which a signal would miss or kill.
export MTROBUST_STOP_FILE=$PWD/.mtrobust-stop-$SLURM_JOB_ID
rm -f "$MTROBUST_STOP_FILE"
trap 'rm -f "$MTROBUST_STOP_FILE"' EXIT
trap ': >> "$MTROBUST_STOP_FILE"' USR1 TERM

# In an array, {a,b,c} in an argument becomes one of its values; several such lists span their product.
# {task} is the array index.
arguments=()
index=${SLURM_ARRAY_TASK_ID:-}
for argument in "$@"; do
    if [[ -n $index && $argument =~ ^\{([^{}\"]*,[^{}\"]*)\}$ ]]; then
        IFS=, read -ra values <<< "${BASH_REMATCH[1]}"
        argument=${values[index % ${#values[@]}]}
        index=$((index / ${#values[@]}))
    fi
    arguments+=("${argument//"{task}"/${SLURM_ARRAY_TASK_ID:-0}}")
done

ranks_per_node=${MTROBUST_RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}
ranks=$((SLURM_JOB_NUM_NODES * ranks_per_node))
cpus=${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}
((cpus >= ranks_per_node)) ||
    fail "each node has $ranks_per_node ranks and $cpus CPU(s): give sbatch --cpus-per-task or --exclusive"
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((cpus / ranks_per_node))}

# The batch script runs on the first node. The kernel there picks a port that no other job holds.
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
address=$(scontrol show node "$first_node" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
port=$(python -c 'import socket; s = socket.socket(); s.bind(("", 0)); print(s.getsockname()[1])') || exit

options=(--num_machines "$SLURM_JOB_NUM_NODES" --num_processes "$ranks" --rdzv_backend static
    --main_process_ip "${address:-$first_node}" --main_process_port "$port")
# --multi_gpu would overrule the engine that a config or a flag chooses.
if [[ ! " $* " =~ \ --(config.file|use.fsdp|use.deepspeed|multi.gpu)[\ =] ]] && ((ranks > 1)); then
    options+=(--multi_gpu)
fi

# Without --cpus-per-task, the one task of a node has all of the job's CPUs there.
# $SLURM_NODEID is expanded on each node. The launcher would die of these signals and orphan its workers.
# shellcheck disable=SC2016
srun --nodes "$SLURM_JOB_NUM_NODES" --ntasks-per-node 1 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$cpus"} \
    --cpu-bind=none --kill-on-bad-exit=1 --export=ALL \
    bash -c 'trap "" USR1 TERM; exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' _ \
    "${options[@]}" "${arguments[@]}" &
step=$!
while kill -0 "$step" 2> /dev/null; do
    wait "$step"  # a trap ends the wait, but not the step
done
wait "$step"
status=$?

# The trainer writes "saved" only if it stopped in good order with work left, so a crash never requeues.
# A pre-emption's SIGTERM may also have come before the trainer could listen for it.
was_preempted() {
    ((status != 0)) && [[ $(scontrol show job "$this_job") =~ PreemptTime=[0-9] ]]
}

this_job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
if grep -qs saved "$MTROBUST_STOP_FILE" || was_preempted; then
    # A cancelled job, or one that SLURM is already requeueing, is no longer RUNNING. One in its grace time still is.
    if [[ $(squeue --noheader --jobs "$SLURM_JOB_ID" --format '%A %T') == *"$SLURM_JOB_ID RUNNING"* ]]; then
        echo "mtrobust: requeueing job $SLURM_JOB_ID" >&2
        rm -f "$MTROBUST_STOP_FILE"
        scontrol requeue "$this_job"
        exit
    fi
    exit 143
fi
exit "$status"
