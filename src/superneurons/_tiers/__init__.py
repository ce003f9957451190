"""Where evicted bytes go."""
