"""The monitor daemon, which publishes each site's status as ads, metrics and alarms."""
