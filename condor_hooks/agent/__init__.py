"""What runs on a compute node: see main.py. It keeps to the standard library of Python 3.6."""
