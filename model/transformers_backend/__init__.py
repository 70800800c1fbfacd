"""Runs the networks that transformers implements, over Bridle's pages. Nothing else imports transformers."""
