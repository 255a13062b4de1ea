"""The accounts of one pool of pages."""

import collections

NOWHERE = -1


class Pool:
    """A page is empty, in use, or idle: unused, but kept under a key until its room is needed.

    A page with a key is never written again. The slots of recurrent states are kept in one too.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.users: collections.Counter[int] = collections.Counter()
        self._empty: list[int] = []
        self._touched = 0  # Those from here on were never used, and so take no memory.
        self._idle: collections.OrderedDict[int, None] = collections.OrderedDict()
        self._keys: dict[int, bytes] = {}
        self.by_key: dict[bytes, int] = {}

    @property
    def available(self) -> int:
        return self.size - len(self.users)

    def take(self) -> int:
        """An empty page, or else the one that has been idle for longest."""
        if not self._empty and self._touched < self.size:
            self._empty.append(self._touched)
            self._touched += 1
        if not self._empty:
            self.forget(self._keys[next(iter(self._idle))])
        return self.share(self._empty.pop())

    def share(self, page: int) -> int:
        self._idle.pop(page, None)
        self.users[page] += 1
        return page

    def release(self, page: int) -> None:
        if page == NOWHERE:
            return
        self.users[page] -= 1
        if self.users[page]:
            return
        del self.users[page]
        if page in self._keys:
            self._idle[page] = None
        else:
            self._empty.append(page)

    def is_writable(self, page: int) -> bool:
        return self.users[page] == 1 and page not in self._keys

    def publish(self, page: int, key: bytes) -> None:
        """Lets others find a page that is complete, unless another holds the same."""
        if key not in self.by_key:
            self.by_key[key], self._keys[page] = page, key

    def forget(self, key: bytes) -> None:
        page = self.by_key.pop(key, NOWHERE)
        self._keys.pop(page, None)
        if page in self._idle:
            del self._idle[page]
            self._empty.append(page)
