"""The connected workload, in which the agent runs a real startd that joins the pool."""
