"""Plans requests and follows what becomes of them, under one lock."""
