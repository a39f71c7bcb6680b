"""What a site is doing, as typed records, and what that means. This package imports only `common`."""
