"""The collectors that need MXNet. `Observer` lists those that are in use."""
