"""Reads list files as people save them. Start at `reader.py`."""
