# The best of several pretrained networks, for your own images. Needs only --dataset-path.
dataset: folder
model-name: auto
effort: normal
init-from: pretrained
image-size: 224
fit-shape: true
fit-head: true
class-balance: logits
tune-below: 0.8
validation-micro-batch-size: 4

# The rest applies where further layers are trained. `workflows/inner_runs.py` changes some for its own.
freeze-batch-norm: true
layer-decay: 0.8
num-epochs: auto
micro-batch-size: 8
global-batch-size: 16
fit-batch: true
norm-layer: {name: custom_batch_norm, momentum: 0.9}
optimizer: adamw
learning-rate: 1e-4
weight-decay: 0.01
lr-schedule: cosine
lr-warmup-params: {warmup_mode: mask, warmup_share: 1/12}
label-smoothing: 0.1
