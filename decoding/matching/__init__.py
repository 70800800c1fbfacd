"""Finds a list's phrases in text, and the tokens that would complete one."""
