"""Stands in for the site's xrootd servers towards one job, which needs no network and no change for that."""
