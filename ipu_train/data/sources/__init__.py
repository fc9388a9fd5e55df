"""The data sets by name. A source's file loads no TensorFlow until its data is asked for."""

from ipu_train.data.sources import cifar, folder, imagenet, mnist

SOURCES = {
    **cifar.SOURCES,
    **mnist.SOURCES,
    **imagenet.SOURCES,
    **folder.SOURCES,
}
