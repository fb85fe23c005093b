#!/usr/bin/env bash
# Run a training command on every node, with batchwell and a Redis beside it for as long as it lasts:
#
#     DATA=/shared/data sbatch --nodes=16 --gpus-per-node=8 deploy/slurm.sbatch torchrun ... train.py
#
# The command finds BATCHWELL_ADDRESS and BATCHWELL_AUTH_TOKEN in its environment.
# To keep tokens for later jobs, also set BATCHWELL_STORE to a shared folder. The replicas inherit it.
#SBATCH --job-name=batchwell
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
set -euo pipefail

: "${DATA:?Set DATA to the folder that holds the dataset.}" "${1:?Name the training command.}"
: "${REPLICAS:=2}" "${WORKERS:=4}" "${REDIS_MEMORY:=16gb}"
: "${BIND:=0.0.0.0}" "${PORT:=50051}" "${REDIS_PORT:=6379}"

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
secret() { od -An -N24 -tx1 /dev/urandom | tr -d ' \n'; }
beside() { exec srun --overlap --nodes=1 --ntasks=1 --cpus-per-task="$((WORKERS + 1))" --nodelist="$1" "${@:2}"; }
services=()
trap 'kill "${services[@]}" 2>/dev/null || true; wait' EXIT

# Secrets travel by standard input and the environment, since anyone on a node can read a command line.
password=$(secret)
beside "${nodes[0]}" redis-server - --bind "$BIND" --port "$REDIS_PORT" --save "" \
    --maxmemory "$REDIS_MEMORY" --maxmemory-policy allkeys-lru <<<"requirepass $password" &
services+=($!)

BATCHWELL_AUTH_TOKEN=$(secret)
BATCHWELL_ADDRESS=
export BATCHWELL_AUTH_TOKEN BATCHWELL_ADDRESS
for node in "${nodes[@]:0:REPLICAS}"; do
    BATCHWELL_REDIS="redis://:$password@${nodes[0]}:$REDIS_PORT" \
        beside "$node" batchwell serve --listen "$BIND:$PORT" --data-root "$DATA" --workers "$WORKERS" &
    services+=($!)
    BATCHWELL_ADDRESS+="${BATCHWELL_ADDRESS:+,}$node:$PORT"
done

# Trainers wait for the replicas by themselves.
srun --overlap --cpus-per-task="$SLURM_CPUS_ON_NODE" --kill-on-bad-exit "$@"
