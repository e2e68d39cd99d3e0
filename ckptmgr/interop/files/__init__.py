"""File formats, byte by byte. What their contents mean is left to `readers`."""
