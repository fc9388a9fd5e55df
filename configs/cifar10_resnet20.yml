# ResNet-20 on CIFAR-10, with crop and flip.
dataset: cifar10
model-name: cifar_resnet20
# Standardizing each image would count the crop's black border, which test images lack.
pixel-norm: imagenet
num-epochs: 54
micro-batch-size: 32
global-batch-size: 128
optimizer-params: {momentum: 0.9, nesterov: true}
learning-rate: 0.1
lr-schedule: polynomial  # With the default power of 1, a straight line down to zero.
lr-warmup-params: {warmup_mode: shift, warmup_epochs: 1}
l2-regularization: 5e-4
label-smoothing: 0.1
