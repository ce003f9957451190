"""Implements the `superneurons` command."""
