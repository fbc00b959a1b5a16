"""What to tell a user of a result: how sure it is, what looks wrong, what to label next."""
