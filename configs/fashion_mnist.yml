# ResNet-20 on Fashion-MNIST.
extends: cifar10_resnet20
dataset: fashion_mnist
pixel-norm: null
num-epochs: 6
lr-schedule: cosine
lr-warmup-params: {warmup_mode: shift, warmup_epochs: 0.5}
crop-padding: 1
flip: true
