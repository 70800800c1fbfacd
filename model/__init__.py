"""Tokens in, logits out. Nothing here picks a token."""
