"""Describes ops: their schemas, whether they may be replayed, their costs, and their recorded calls."""
