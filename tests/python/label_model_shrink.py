"""Delta debugging: deleting items from a list for as long as it still fails."""


def shrink(items, fails, most_replays=150):
    """A sub-list for which `fails` holds. Unless the replays ran out, no single item can be deleted from it."""
    size = max(len(items) // 2, 1)
    start = 0
    has_shrunk = False
    for _ in range(most_replays):
        if start >= len(items):
            if not items or (size == 1 and not has_shrunk):
                break
            size = max(size // 2, 1)
            start = 0
            has_shrunk = False
        shorter = items[:start] + items[start + size :]
        if fails(shorter):
            items = shorter
            has_shrunk = True
        else:
            start += size
    return items
