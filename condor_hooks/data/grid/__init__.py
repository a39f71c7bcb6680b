"""The grid's storage: root://, davs:// and https://, with tokens and proxies."""
