# ResNet-18 from ImageNet weights, on your own images. Needs only --dataset-path.
# Measured on two Zen 3 cores: 85.2% in 9 min, on 2,000 enlarged CIFAR-10 images.
dataset: folder
model-name: resnet18
init-from: imagenet
image-size: 128
min-crop-area: 0.4
num-epochs: 6
micro-batch-size: 16
global-batch-size: 32
norm-layer: {name: custom_batch_norm, momentum: 0.9}
optimizer: adamw
learning-rate: 1e-3
weight-decay: 0.01
lr-schedule: cosine
lr-warmup-params: {warmup_mode: mask, warmup_epochs: 0.5}
label-smoothing: 0.1
validation-micro-batch-size: 16
