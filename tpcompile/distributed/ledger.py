"""gloo aborts the process when ranks put different sizes into one collective, as data ranks on different branches may.

So each first writes its size into the group's store, where the earliest entry stands. Nobody waits for that.
"""

from __future__ import annotations

import uuid

import torch.distributed as dist
from torch.utils.weak import WeakIdKeyDictionary

from tpcompile.compat.distributed import store_of

#: Keys are used again in turn. Ranks are never that many collectives apart.
_KEYS = 64
_ledgers = WeakIdKeyDictionary()


class _Ledger:
    def __init__(self, group: dist.ProcessGroup) -> None:
        prefix = [uuid.uuid4().hex]  # a store may outlive its group
        dist.broadcast_object_list(prefix, group=group, group_src=0)
        self.store = dist.PrefixStore(prefix[0], store_of(group))
        self.count, self.entries = 0, [""] * _KEYS

    def enter(self, size: int) -> int:
        key, entry = self.count % _KEYS, f"{self.count} {size}"
        standing = self.store.compare_set(str(key), self.entries[key], entry).decode()
        self.count, self.entries[key] = self.count + 1, standing
        return int(standing.split()[1])


def first_size(group: dist.ProcessGroup, size: int) -> int:
    """The size that the earliest rank has entered for the group's next collective. This rank's is `size`."""
    if group not in _ledgers:
        _ledgers[group] = _Ledger(group)
    return _ledgers[group].enter(size)
