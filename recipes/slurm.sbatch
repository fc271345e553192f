#!/bin/bash
# sbatch recipes/slurm.sbatch RUN_FOLDER [--KEY VALUE ...], with the project's environment active and the folder on a
# shared disk. $RECIPE chooses another recipe. The job listens on the nodes' network, which must be trusted.
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@600
set -u
# Ray does not start without a token. This one lives as long as the job, and srun hands it to the other nodes.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token
folder=${1:?give the run folder}
shift

# Only the warning before the time limit leads to a requeue. After a pre-emption, Slurm requeues by itself.
ending=
job=
stop() {
    ending=${ending:-$1}
    [[ $job ]] && kill -TERM "$job" 2>/dev/null
}
trap 'stop time-limit' USR1
trap 'stop cancelled' TERM
trap 'stop ray-failed' USR2

# The head's address is the one by which another node knows it. Ray would look for a route to a public host.
others=$((SLURM_JOB_NUM_NODES - 1))
lookup=(getent ahostsv4 "$(hostname)")
((others)) && lookup=(srun --nodes 1 --ntasks 1 --exclude "$SLURMD_NODENAME" --cpu-bind none "${lookup[@]}")
read -r address _ <<<"$("${lookup[@]}")"
head=${address:?the nodes cannot resolve $(hostname)}:6379
harness ray start --head --node-ip-address "$address" --port 6379 || exit
# Slurm may lose track of Ray's daemons, and a requeued job would find their port taken. The node is this job's alone.
trap 'ray stop --force >/dev/null 2>&1' EXIT
if ((others)); then
    {
        srun --nodes $others --ntasks $others --exclude "$SLURMD_NODENAME" --cpu-bind none --kill-on-bad-exit \
            harness ray start --address "$head" --block
        kill -USR2 $$ 2>/dev/null
    } &
fi

status=75
if [[ ! $ending ]]; then
    harness train "${RECIPE:-recipes/multi-node.toml}" --cluster.address "$head" --output-dir "$folder" --resume "$@" &
    job=$!
    # A trapped signal ends a wait early.
    while kill -0 $job 2>/dev/null; do wait $job; done
    wait $job
    status=$?
fi
if [[ $ending == ray-failed ]] && ((status != 0)); then
    echo "error: Ray failed on another node; its message is above" >&2
    exit 1
fi
# A signal that comes before Python has started gives 143.
[[ $ending == time-limit ]] && ((status == 75 || status == 143)) && scontrol requeue "$SLURM_JOB_ID"
exit $status
