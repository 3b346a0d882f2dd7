"""The user's values: how they are stored, read back and compared. No framework is imported."""
