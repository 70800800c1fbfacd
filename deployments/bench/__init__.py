"""Loads OpenAI-style servers and compares them: `bridle bench`."""
