"""Taking a run from start to end."""
