"""Running on IPUs. Every module here needs the Poplar SDK.

It has run on the Python layer of SDK 3.4 and on a double of it, but never on hardware.
"""
