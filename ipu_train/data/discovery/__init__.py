"""The inventory of a folder of images: their classes, splits and groups."""
