"""The adapter for a loop that the script writes itself."""
