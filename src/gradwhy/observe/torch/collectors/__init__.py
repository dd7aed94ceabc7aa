"""The collectors that need torch. `Observer` lists those that are in use."""
