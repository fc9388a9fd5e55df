# ResNet-20 on Fashion-MNIST.
# Measured on two Zen 3 cores, with TensorFlow's kernels: 93.02% in 10 min.
extends: cifar10_resnet20
dataset: fashion_mnist
pixel-norm: null
num-epochs: 6
lr-schedule: cosine
lr-warmup-params: {warmup_mode: shift, warmup_epochs: 0.5}
crop-padding: 1
flip: true
