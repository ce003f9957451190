"""A step as plain data, and what to do with it. Nothing here imports torch."""
