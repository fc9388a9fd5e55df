"""Merging the labels that the folders and the tables give, or refusing where they differ."""
