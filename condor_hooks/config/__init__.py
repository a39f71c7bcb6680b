"""A bridge host's knobs, and the accounts and logins that follow from them. All of its processes read these."""
