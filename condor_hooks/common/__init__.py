"""Mechanisms that any part may use, each written once.

The agent takes them to the nodes, so they keep to the standard library of Python 3.6.
"""
