"""Each reader reports what one source says about the images, and decides nothing else."""
