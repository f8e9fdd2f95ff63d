#!/usr/bin/env bash
# Two nodes of four GPUs:  sbatch examples/slurm.sh fit --out checkpoints/mbert
# Run the same command once with --download_only on the login node first. A requeued job continues where it stopped.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
set -euo pipefail
srun --kill-on-bad-exit=1 python -m xnli_tta "$@" --trainer.strategy ddp \
    --trainer.num_nodes "$SLURM_JOB_NUM_NODES" --trainer.devices "$SLURM_NTASKS_PER_NODE"
