"""How many allocations a site holds: pure decisions, and the loop that carries them out."""
