"""The bridge daemon, which runs as the user condor. daemon.py wires it up, and site.py each of its sites."""
