#!/bin/bash
# sbatch recipes/slurm.sbatch RUN_FOLDER, with the project's environment active and the folder on a shared disk.
# Never run under Slurm yet. Ray listens on the nodes' network, so use it only where that network is trusted.
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@600
set -u
export RAY_USAGE_STATS_ENABLED=0

head=$(hostname)
ray start --head --port 6379 --include-dashboard=false
srun --nodes $((SLURM_NNODES - 1)) --ntasks-per-node 1 --exclude "$head" ray start --address "$head:6379" --block &

harness train recipes/multi-node.toml --cluster.address "$head:6379" --output-dir "$1" --resume &
job=$!
trap 'kill -USR1 $job' USR1 TERM
# A trapped signal ends the first wait early.
wait $job
status=$?
if ((status > 128)); then
    wait $job
    status=$?
fi
((status == 75)) && scontrol requeue "$SLURM_JOB_ID"
exit $status
