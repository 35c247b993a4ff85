"""gloo aborts the process when ranks put different sizes into one collective, as data ranks on different branches may.

So each first writes its size into the group's store, where the earliest entry stands. Nobody waits for that.
"""

import itertools
import uuid

import torch.distributed as dist
from torch.utils.weak import WeakIdKeyDictionary

from tpcompile.compat.distributed import store_of

#: Keys are used again in turn. Ranks are never that many collectives apart.
_KEYS = 64
#: For each group: its store, a counter of its collectives, and the entry that last stood under each key.
_ledgers = WeakIdKeyDictionary()


def first_size(group: dist.ProcessGroup, size: int) -> int:
    """Return the size that the earliest rank has entered for the group's next collective. This rank's is `size`."""
    if group not in _ledgers:
        prefix = [uuid.uuid4().hex]  # a store may outlive its group
        dist.broadcast_object_list(prefix, group=group, group_src=0)
        _ledgers[group] = dist.PrefixStore(prefix[0], store_of(group)), itertools.count(), [""] * _KEYS
    store, counter, entries = _ledgers[group]
    key = (count := next(counter)) % _KEYS
    entries[key] = store.compare_set(str(key), entries[key], f"{count} {size}").decode()
    return int(entries[key].split()[1])
