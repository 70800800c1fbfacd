"""The `bridle` command."""
