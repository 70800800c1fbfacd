"""The `sampler` deployment: it masks the logits and picks the next tokens."""
