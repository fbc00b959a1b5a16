"""Selection of the rows to label next."""
