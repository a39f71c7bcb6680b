"""Typed records of what a site is doing. Any package may import them, because they import only `common`."""
