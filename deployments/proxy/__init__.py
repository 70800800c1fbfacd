"""`bridle proxy`: guards the text of another OpenAI-compatible API. Start reading at `app.py`."""
