"""Builds the parts, enters and leaves, and reports."""
