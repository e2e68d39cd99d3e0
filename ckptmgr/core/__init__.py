"""When to save and what to restore."""
