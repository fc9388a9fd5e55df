# ResNet-20 on Fashion-MNIST.
extends: cifar10_resnet20
dataset: fashion_mnist
num-epochs: 10
crop-padding: 1
flip: true
