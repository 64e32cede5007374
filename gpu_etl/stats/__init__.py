"""Statistics: partial, merge, finish. Every merge is exact, so no partitioning can change a result."""
