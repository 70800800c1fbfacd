"""The `model` deployment: it batches requests, runs the network, and owns the operator's list."""
