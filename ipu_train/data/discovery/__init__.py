"""Reading a folder of images: their labels, splits and subjects."""
