"""All that talks to NVIDIA's driver. It runs on compute nodes too, so it keeps to Python 3.6's standard library."""
