"""HTCondor as the other packages need it: knobs, job ads, and life under condor_master."""
