"""Plan in, Run out: prepares each model, and holds and measures its levels."""
