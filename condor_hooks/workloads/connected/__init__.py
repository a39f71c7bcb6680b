"""The bridge's part in connected mode, where each node runs a startd of its own."""
