"""Defines the package's logger, which at the DEBUG level explains each recorded step and each plan."""

import logging

logger = logging.getLogger("superneurons")

PLANS = 5
"""Whole plans are logged at this level. They can have thousands of lines."""
