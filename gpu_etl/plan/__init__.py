"""Planning: binding a graph to columns, which gives an expression for each, and lowering that to a physical plan."""
