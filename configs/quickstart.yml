# A small network on the embedded sample of Fashion-MNIST.
dataset: fashion_mnist_sample
model-name: toy_model_bn
num-epochs: 12
micro-batch-size: 16
global-batch-size: 64
optimizer-params: {momentum: 0.9, nesterov: true}
learning-rate: 0.03
lr-schedule: cosine
lr-warmup-params: {warmup_mode: shift, warmup_epochs: 1}
l2-regularization: 5e-4
label-smoothing: 0.1
