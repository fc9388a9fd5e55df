# ResNet-50 on ImageNet for a POD16: SGD, four pipelines of four IPUs.
# Not measured: accuracy, speed and fit in IPU memory. This network usually reaches about 76%.
dataset: imagenet
model-name: resnet50
num-epochs: 90
micro-batch-size: 16
num-replicas: 4
global-batch-size: 4096

# Linear scaling with a warm-up, after Goyal et al. (2017): 0.1 for every 256 images.
optimizer-params: {momentum: 0.9, nesterov: true}
lr-schedule: cosine
lr-schedule-params: {initial_learning_rate: 3.90625e-4}
lr-warmup-params: {warmup_mode: shift, warmup_epochs: 5}
l2-regularization: 1e-4
label-smoothing: 0.1
norm-layer: {name: custom_batch_norm, momentum: 0.9}

precision: "16.16"
loss-scaling: 512
half-partials: true
stable-norm: true
pipeline-splits: [conv2_block2_out, conv3_block1_out, conv4_block2_out]
recomputation: true
available-memory-proportion: [15]
optimizer-state-offloading: false
