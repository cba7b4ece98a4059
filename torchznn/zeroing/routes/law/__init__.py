"""A law solved on its own: E(t) from E at the start, with no linear algebra in it."""
