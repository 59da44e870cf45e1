"""Real applications, unchanged but for their base URL, before `weaver serve --auto`."""
