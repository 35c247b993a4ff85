"""gloo aborts or hangs when ranks start different collectives, as data ranks on different branches may.

So each first writes what it will start into the group's store, where the earliest entry stands. Nobody waits for that.
A rank that differs leaves a note there, which those that have begun to wait look for.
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


def enter(group: dist.ProcessGroup, signature: str, doing: str) -> str | None:
    """Enter the group's next collective. If the earliest rank's has another signature, say what the two are doing."""
    if group not in _ledgers:
        prefix = [uuid.uuid4().hex]  # a store may outlive its group
        dist.broadcast_object_list(prefix, group=group, group_src=0)
        _ledgers[group] = dist.PrefixStore(prefix[0], store_of(group)), itertools.count(), [""] * _KEYS
    store, counter, entries = _ledgers[group]
    key = (count := next(counter)) % _KEYS
    entries[key] = store.compare_set(
        str(key), entries[key], f"{count} {signature} rank {group.rank()} {doing}"
    ).decode()
    _, first, what = entries[key].split(" ", 2)
    if first == signature:
        return None
    store.set("parted", note := f"ranks are at a different block, as {what} while rank {group.rank()} {doing}")
    return note


def parted(group: dist.ProcessGroup) -> str | None:
    """Return the note of a rank that will not take part, if there is one."""
    store = _ledgers[group][0]
    return store.get("parted").decode() if store.check(["parted"]) else None
