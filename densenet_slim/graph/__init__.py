"""The folded inference graph, and its passes."""
