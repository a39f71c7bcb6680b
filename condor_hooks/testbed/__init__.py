"""Real HTCondor, Slurm and sshd in namespaces, for the demo, the tests and the benchmarks."""
