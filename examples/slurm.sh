#!/bin/bash
#SBATCH --nodes 2 --ntasks-per-node 1 --gpus-per-node 8 --cpus-per-task 32
#SBATCH --time 4:00:00 --requeue --open-mode append
# Without --cpus-per-task, all eight ranks would share one CPU. --max-time saves the run before the job's
# limit. The job is queued again only if this attempt was interrupted, so a failing job does not loop.
# export GLOO_SOCKET_IFNAME=eth0
HEAD=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
STARTED=$(mktemp)
srun --kill-on-bad-exit --cpus-per-task "$SLURM_CPUS_PER_TASK" \
    torchrun --nnodes 2 --nproc-per-node 8 --rdzv-backend c10d --rdzv-endpoint $HEAD:29500 --rdzv-id $SLURM_JOB_ID \
    -m ignite_lm.run electra --run-dir runs/big --max-time 3:50:00
if [ runs/big/metrics.json -nt "$STARTED" ] && grep -q '"status": "interrupted"' runs/big/metrics.json; then
    scontrol requeue "$SLURM_JOB_ID"
fi
