"""Renderers: each is a function of a report."""
