"""What a split node offers its jobs from beyond the machine: tunnels to the bridge, and /cvmfs."""
