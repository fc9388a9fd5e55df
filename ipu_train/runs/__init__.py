"""What a run stores: its directory, manifest, checkpoints and journal."""
