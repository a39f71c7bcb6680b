"""Verified copies over SSH, and the file transfer plugin that makes them."""
