"""Storage protocols, one in each file."""
