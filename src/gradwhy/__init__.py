"""Is my network learning, and if not, which line stops it?

The public interface is the `gradwhy` command and the names in `__all__`. Every submodule is private.
"""

__all__: list[str] = []
