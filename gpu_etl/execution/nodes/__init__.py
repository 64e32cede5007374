"""What each kind of node of the physical plan does when it is run."""
