"""From a request's body to a new body, and citations back. There is no HTTP here."""
