"""Running on CPUs and GPUs."""
