"""The networks, as flat functional Keras models."""
