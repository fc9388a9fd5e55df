"""Our own layers, and the factory that the families build with."""
