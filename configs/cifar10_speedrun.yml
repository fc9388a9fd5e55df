# The speedrun network on CIFAR-10, with Muon, scored over flips and shifts too.
dataset: cifar10
model-name: speedrun
pixel-norm: imagenet
num-epochs: 9
micro-batch-size: 125
global-batch-size: 1000
norm-layer: {name: custom_batch_norm, momentum: 0.6}
optimizer: muon
optimizer-params:
  momentum: 0.6
  nesterov: true
  steps: 3
  renormalize: true
  sgd_momentum: 0.85
  sgd_rate_ratio: 310
learning-rate: 0.17
lr-schedule: polynomial  # With the default power of 1, a straight line down to zero.
l2-regularization: 3.8e-5
label-smoothing: 0.2
alternate-flips: true
crop-padding: 2
crop-fill: reflect
tta: true
ckpts-per-epoch: 1/9
