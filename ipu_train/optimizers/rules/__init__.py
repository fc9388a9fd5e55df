"""The recipes' update rules, a file each."""
