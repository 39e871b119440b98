#!/bin/bash
# sbatch slurm.sbatch recipe.yaml
# Each task is a Dask worker. The workers of all nodes preprocess, and then each runs one rank of the training. The
# recipe, its files and its store must be on a file system that all nodes share. Submitting it again goes on from where
# the last job stopped, also with another number of nodes.
#
# For GPUs, ask for as many on a node as it has tasks: sbatch --gpus-per-node=4 slurm.sbatch recipe.yaml
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --mem-per-cpu=2G
#SBATCH --time=04:00:00
#SBATCH --signal=B:TERM@300
set -euo pipefail

address="tcp://$(hostname):8786"
dask scheduler --host "$(hostname)" --port 8786 --no-dashboard &
srun --cpus-per-task "$SLURM_CPUS_PER_TASK" dask worker "$address" --nthreads "$SLURM_CPUS_PER_TASK" --no-dashboard \
    --memory-limit "$((SLURM_CPUS_PER_TASK * SLURM_MEM_PER_CPU))MiB" &

# With exec, the SIGTERM five minutes before the time limit reaches the run alone. It saves a checkpoint while the
# workers still live. SLURM ends them, and the scheduler, once the run has ended.
exec outcrop run "$@" --set "resources.cluster=$address" --set "resources.trainers=$SLURM_NTASKS"
