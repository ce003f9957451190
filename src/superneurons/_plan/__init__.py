"""Describes a step as plain data, and plans what to do with it. Nothing here imports torch."""
