"""The operator's live policy, for whichever replica needs it."""
