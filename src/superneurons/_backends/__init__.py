"""The devices that a budget can apply to."""
