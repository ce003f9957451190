"""Moves what the program holds, and leaves it valid."""
