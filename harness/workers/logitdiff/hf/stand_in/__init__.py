"""Small random models with the architecture of any other."""
