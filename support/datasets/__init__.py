"""Dataset layouts and label formats."""
