"""Decides which tokens each step computes and which KV cache pages hold them. It sees only integers."""
