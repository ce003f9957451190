"""Other ways to run an op, in less room."""
