"""Sources: anything that holds weights, ours or another tool's, behind one lazy interface."""
