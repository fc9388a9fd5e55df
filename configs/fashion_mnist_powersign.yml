# The recipe fashion_mnist with PowerSign.
# Measured on two Zen 3 cores, with TensorFlow's kernels: 93.03% in 13 min.
extends: fashion_mnist
optimizer: powersign
optimizer-params: {mu: 0.9, clip: 1}
learning-rate: 0.6
