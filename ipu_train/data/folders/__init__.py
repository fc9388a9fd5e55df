"""A user's folder of images: what is in it, what that means, and its pixels."""
