"""From an image file to pixels: decoding, deep pixels, the first scan and its caches."""
