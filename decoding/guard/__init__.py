"""Text in, text out: holding back, actions and hits. This is the promise. Start reading at `guard.py`."""
