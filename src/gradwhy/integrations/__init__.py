"""Callbacks for training libraries. Each module needs its own library, so none is imported here."""
