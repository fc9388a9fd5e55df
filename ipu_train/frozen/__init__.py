"""Fitting a head to the features of a frozen network."""
