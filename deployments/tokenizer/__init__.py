"""The `tokenizer` deployment: it serves HTTP, validates and tokenizes requests, and relays their text."""
