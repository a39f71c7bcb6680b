"""The storage protocols that write in place, one in each file. Each implements the two classes of base.py."""

# The Endpoint class of each URL scheme. It is imported at first use, since a protocol may need a large library.
SCHEMES = {"scp": "condor_hooks.data.storage.scp:ScpEndpoint", "sftp": "condor_hooks.data.storage.sftp:SftpEndpoint"}
