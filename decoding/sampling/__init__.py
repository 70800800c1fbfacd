"""Works on logits: penalties, the nucleus, draws, beams, shortlists and log-probabilities."""
