#!/usr/bin/env bash
# sbatch examples/slurm.sh config/cfg3f.py              one node of 8 GPUs
# sbatch --nodes=2 examples/slurm.sh config/cfg3f.py    two
# Two minutes before the time limit, the run is saved and the job goes back into the queue. See docs/cluster.md.
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=2:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Slurm warns this shell alone. Pass that on as SIGTERM, which every torchrun hands to its processes.
warned=false
trap 'warned=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=100 # seconds that they have to save; torch 2.11 always gives 30

# One torchrun on each node. It runs in the background, since bash takes no signal while it runs a command.
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun bash -c 'exec torchrun --node_rank="$SLURM_NODEID" "$@"' torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc_per_node="$SLURM_GPUS_ON_NODE" \
    --master_addr="$first_node" --master_port=$((20000 + SLURM_JOB_ID % 10000)) \
    train.py "$@" &
wait $!
status=$?

if $warned; then
    wait # the signal ended the first wait, and the run is still being saved
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
