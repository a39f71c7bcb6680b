"""The starter hook. It runs once for each job, as that job's uid, and imports only what that needs."""
