"""What a run stores: its directory, manifest, checkpoints and log of metrics."""
