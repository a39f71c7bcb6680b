"""Storage protocols, one in each file. To add one, implement the two classes of base.py and add its scheme here."""

# The Endpoint class of each URL scheme. It is imported at first use, since a protocol may need a large library.
SCHEMES = {"scp": "condor_hooks.data.storage.scp:ScpEndpoint", "sftp": "condor_hooks.data.storage.sftp:SftpEndpoint"}
