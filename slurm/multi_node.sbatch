#!/bin/bash
# With the environment active:
#   sbatch --gpus-per-node 4 --cpus-per-task 32 slurm/multi_node.sbatch recipes/gas_turbine.py --output runs/turbine
# Site options go on that command line, or here. Keep launch.sh beside this file.
#SBATCH --job-name=mtrobust
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

# SLURM runs a copy of this script, and remembers where the original is.
command -v scontrol > /dev/null || { echo "mtrobust: error: scontrol is not on this node's PATH" >&2; exit 1; }
original=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=\(.*\.sbatch\).*/\1/p' | head -n 1)
launch=$(dirname "$original")/launch.sh
[[ -f $launch ]] || { echo "mtrobust: error: $launch is missing; keep it beside the .sbatch script" >&2; exit 1; }
exec bash "$launch" "$@"
