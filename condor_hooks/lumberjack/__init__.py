"""Lumberjack's part on the access point, which pauses jobs and takes their results in, and the way to call it.

`home` runs as root. All that reads or writes a user's files runs in a child, as that user.
"""
