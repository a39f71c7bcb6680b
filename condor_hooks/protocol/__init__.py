"""The on-disk protocol between the bridge and the nodes: see docs/protocol.md.

This package runs on compute nodes too, so it keeps to the standard library of Python 3.6.
"""
