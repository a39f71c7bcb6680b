"""Keeps each job apart from the others and from the account, although all of them run under one uid."""
