"""Knows where the loop is: the mode, the step being recorded, and the plan being followed."""
