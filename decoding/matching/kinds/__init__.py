"""The kinds of personal data that Bridle knows, one to a module. Start reading at `search.py`."""
