"""The supported architectures as torch modules, and the loading of their weights."""
