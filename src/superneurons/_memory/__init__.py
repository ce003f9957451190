"""Knows where each value's bytes are, moves them, and makes room."""
