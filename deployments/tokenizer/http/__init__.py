"""The routes. Each translates its fields into one `Job`, and a `Transcript` into its reply."""
