"""The one step that merges what the folders and the tables claim, or refuses where they differ."""
