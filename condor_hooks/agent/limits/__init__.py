"""Keeps each job to its share of a node's cores, memory and disk. The account may have no cgroups and no quotas."""
