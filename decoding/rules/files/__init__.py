"""Reads blocklist files in the forms that people save them in. Start reading at `reader.py`."""
