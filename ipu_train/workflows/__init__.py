"""What a command does from start to end: its stages, a selection among them, and a publication."""
