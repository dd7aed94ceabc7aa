import gc


def pytest_collection_finish():
    """All that has been imported stays to the end, so no full collection need walk it again."""
    gc.collect()
    gc.freeze()
