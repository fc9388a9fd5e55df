# ResNet-50 on ImageNet for a POD16: LARS as in MLPerf, sixteen replicas of one IPU.
# Not measured: accuracy, speed and fit in IPU memory. MLPerf's target is 75.9%.
extends: ipu_imagenet_resnet50_pod16
num-epochs: 38
num-replicas: 16
global-batch-size: 3584
dbn-replica-group-size: 2

optimizer: lars
optimizer-params: {momentum: 0.9, weight_decay: 1e-4, eeta: 0.001, epsilon: 0}
l2-regularization: 0
lr-schedule: polynomial
lr-schedule-params: {initial_learning_rate: 3e-3, end_learning_rate_ratio: 1e-5, power: 2}
lr-warmup-params: {warmup_mode: shift, warmup_epochs: 2}

# All stages share one IPU. The splits only mark the activations that recomputation keeps.
pipeline-schedule: Sequential
pipeline-splits: [conv2_block1_out, conv2_block3_out, conv3_block1_out, conv3_block3_out,
                  conv4_block1_out, conv4_block4_out]
device-mapping: [0, 0, 0, 0, 0, 0, 0]
internal-exchange-optimization-target: memory
max-cross-replica-buffer-size: 5e7

mlperf-logging: true
first-ckpt-epoch: 2
ckpts-per-epoch: 1/4
