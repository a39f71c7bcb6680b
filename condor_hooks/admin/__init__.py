"""What an administrator's commands do to a site. They run as root, and need no daemon."""
