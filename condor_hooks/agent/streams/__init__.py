"""The node's end of the streams to its jobs, and what runs over them."""
