"""What is known of an op: its schema, whether it may be replayed, and its cost."""
