"""The transfer queue, which moves split jobs' files between the shared filesystem and the site's storage."""
