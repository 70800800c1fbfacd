"""Trains character models, and converts nanoGPT's, into folders that the server loads. Start at `run.py`."""
