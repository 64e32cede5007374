"""The graph, checked against a schema and fused into one expression for each column."""
