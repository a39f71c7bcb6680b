"""Where the supervisor of version 0.1.0 reads slot.conf, from the upgrade of the package until it is replaced."""
