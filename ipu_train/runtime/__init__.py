"""Where a weight update runs: on IPUs through the Poplar SDK, or emulated on CPUs and GPUs."""
