# A small spiking ResNet on Fashion-MNIST.
extends: fashion_mnist
model-name: spiking_resnet
spiking-params: {widths: [24, 48, 96], blocks: 1, time_steps: 2}
num-epochs: 12
crop-padding: 0
flip: false
