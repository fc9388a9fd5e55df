"""Our own CPU kernels for convolutions and batch norm, compiled on the machine that runs them."""
