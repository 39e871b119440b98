#!/bin/bash
# sbatch slurm.sbatch recipe.yaml
# Preprocess on a Dask worker for each task, then train on the first node. The recipe, its files and its store must be
# on a file system that all nodes share. Submitting it again goes on from where the last job stopped.
#SBATCH --ntasks=8
#SBATCH --cpus-per-task=2
#SBATCH --mem-per-cpu=2G
#SBATCH --time=04:00:00
set -euo pipefail

address="tcp://$(hostname):8786"
dask scheduler --host "$(hostname)" --port 8786 --no-dashboard &
srun dask worker "$address" --nthreads "$SLURM_CPUS_PER_TASK" --no-dashboard \
    --memory-limit "$((SLURM_CPUS_PER_TASK * SLURM_MEM_PER_CPU))MiB" &

# `tiles` names the recipe's last preprocessing stage.
outcrop run "$1" tiles --set "resources.cluster=$address"
kill $(jobs -p)
wait

# With exec, the SIGTERM at the time limit reaches the run, which saves a checkpoint.
exec outcrop run "$1"
