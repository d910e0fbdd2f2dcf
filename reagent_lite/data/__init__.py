"""What every stage shares: the schema, the action space, raw values as numbers, and episodes."""
