"""An allocation that runs a batch of exported jobs in a private HTCondor pool, with no contact with home."""
