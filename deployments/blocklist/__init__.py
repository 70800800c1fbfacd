"""The operator's list: read from files as people save them, and kept current. Start at `reader.py`."""
