#!/usr/bin/env bash
# On each node, with its own NODE_RANK from 0:
#   MASTER_ADDR=first-node NODES=2 NODE_RANK=0 DEVICES=4 examples/torchrun.sh fit --out checkpoints/mbert
set -euo pipefail
torchrun --nnodes "$NODES" --node-rank "$NODE_RANK" --nproc-per-node "$DEVICES" \
    --master-addr "$MASTER_ADDR" --master-port "${MASTER_PORT:-29500}" \
    -m xnli_tta "$@" --trainer.strategy ddp --trainer.num_nodes "$NODES" --trainer.devices "$DEVICES"
