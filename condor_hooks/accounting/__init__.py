"""What an operator reads from the bridge's ledger: core-hours, APEL records, and what has happened to a job."""
