# The recipe fashion_mnist with PowerSign.
extends: fashion_mnist
optimizer: powersign
optimizer-params: {mu: 0.9, clip: 1}
learning-rate: 0.6
