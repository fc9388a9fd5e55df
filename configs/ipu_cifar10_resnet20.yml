# ResNet-20 on CIFAR-10 for four IPUs, in float16.
# Not measured: accuracy and speed. It cuts the batch as cifar10_resnet20 does.
extends: cifar10_resnet20
num-replicas: 4
precision: "16.32"
auto-loss-scaling: true
half-partials: true
