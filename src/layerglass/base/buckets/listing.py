"""A bucket's keys as a tree of folders, with as few requests as possible."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
from collections.abc import Iterator

from layerglass.base.buckets.service import Service, Stat, current_settings

Folder = dict[str, Stat | None]
"""By name. A subfolder has no `Stat`."""

Tree = dict[str, Folder]


class Bucket:
    """Questions about keys are answered from the latest listing that covers them. Only `listed` lists again."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self._trees: dict[str, Tree] = {}
        self._held = collections.Counter[str]()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def listed(self, key: str) -> Iterator[None]:
        if not any(self._held[above] for above in _with_parents(key)):
            self._list(key)
        with self._lock:
            self._held[key] += 1
        try:
            yield
        finally:
            with self._lock:
                self._held[key] -= 1

    def folder(self, key: str) -> Folder | None:
        return self._tree(key).get(key)

    def stat(self, key: str) -> Stat | None:
        above, _, name = key.rpartition("/")
        return self._tree(key).get(above, {}).get(name)

    def _tree(self, key: str) -> Tree:
        trees = self._trees
        found = next((trees[above] for above in _with_parents(key) if above in trees), None)
        return self._list(key) if found is None else found

    def _list(self, key: str) -> Tree:
        # Without the slash, "run1" would list "run10" too. An object with the very name sorts before those.
        objects = self.service.objects(f"{key}/" * bool(key))
        if key and not objects:
            objects = {name: stat for name, stat in self.service.objects(key, 1).items() if name == key}
        tree = _tree_of(objects)
        with self._lock:
            others = {top: known for top, known in self._trees.items() if key not in _with_parents(top)}
            self._trees = others | {key: tree}
        return tree


def bucket_named(scheme: str, name: str) -> Bucket:
    return _connected(scheme, name, current_settings())


@functools.lru_cache(maxsize=16)
def _connected(scheme: str, name: str, settings: frozenset[tuple[str, str]]) -> Bucket:
    """The settings are part of the key, so that an access key that is fixed in a notebook counts."""
    return Bucket(Service(scheme, name))


def _tree_of(objects: dict[str, Stat]) -> Tree:
    tree: Tree = {"": {}}
    for key, stat in objects.items():
        *folders, name = key.split("/")
        if name in (".", "..") or not {"", ".", ".."}.isdisjoint(folders):  # No path could name it.
            continue
        above = ""
        for folder in folders:
            tree[above][folder] = None
            above = f"{above}/{folder}" if above else folder
            tree.setdefault(above, {})
        if name:  # Consoles mark a folder with an empty object whose key ends in a slash.
            tree[above].setdefault(name, stat)
    return tree


def _with_parents(key: str) -> Iterator[str]:
    """The key and the folders above it, innermost first."""
    while key:
        yield key
        key = key.rpartition("/")[0]
    yield ""
