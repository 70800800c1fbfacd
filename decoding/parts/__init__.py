"""A chat's reply has parts: thinking, content and tool calls. This finds them in plain text. Start at `formats.py`."""
