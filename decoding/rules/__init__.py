"""What a rule and a policy are. `files/` reads them from disk."""
