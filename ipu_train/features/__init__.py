"""The features of frozen networks: taking them, caching them, and fitting a head to them."""
