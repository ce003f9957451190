"""Describes what a run did, as text, HTML, JSON or a timeline, and predicts other budgets."""
