"""Our own layers, and the factory that the families build with.

Importing this package registers the layers with Keras, which can then load a model that has them.
"""

from ipu_train.model.layers import noise, spiking

__all__ = ["noise", "spiking"]
