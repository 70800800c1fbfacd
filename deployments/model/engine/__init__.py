"""Bridle's own engine, which computes tokens. Start reading at `loop.py`."""
