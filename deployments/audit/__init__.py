"""The audit trail: a file of hits, a file of the policy's changes beside it, and their summary."""
