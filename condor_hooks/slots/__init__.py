"""One startd for each node, and the supervisor that keeps them."""
