"""Each reader reports what one source claims about the images, and decides nothing else."""
