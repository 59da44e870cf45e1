"""`weaver quality`: do the answers suffer? `rewrite/checks.py` runs each single check."""
