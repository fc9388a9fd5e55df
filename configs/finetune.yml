# ResNet-18 from ImageNet weights, on your own images. Needs only --dataset-path.
dataset: folder
model-name: resnet18
init-from: imagenet
fit-head: true
freeze-batch-norm: true
image-size: 128
num-epochs: auto
micro-batch-size: 16
global-batch-size: 32
fit-batch: true
class-balance: logits
norm-layer: {name: custom_batch_norm, momentum: 0.9}
optimizer: adamw
learning-rate: 2e-4
weight-decay: 0.01
lr-schedule: cosine
lr-warmup-params: {warmup_mode: mask, warmup_share: 1/12}
label-smoothing: 0.1
validation-micro-batch-size: 16
