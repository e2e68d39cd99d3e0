"""From a tree of state to shards and back, on one rank or many."""
