"""Work on the rows that share a key. It is written once, over the engines' primitives, and runs on either."""
