"""From the caller's items, scopes and texts to the integers that the planner works on."""
