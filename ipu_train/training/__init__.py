"""A run: its plan, directory, checkpoints, logs, validation, report and export."""
