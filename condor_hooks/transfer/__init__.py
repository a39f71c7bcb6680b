"""The stand-alone file transfer plugin for scp:// and sftp://, which needs no bridge."""
