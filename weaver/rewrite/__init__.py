"""From a request's body to a new one, and the reply back. The transport is the caller's."""
