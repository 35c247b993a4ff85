"""Ranks that start different collectives hang or abort: dp ranks on different branches, or one that reads logits alone.

So each first writes what it will start into the group's store, where the earliest entry stands. Nobody waits for that.
A rank that differs leaves a note there, which those that have begun to wait look for. An entry costs a round trip to
the store, so most collectives are only counted, unless they are the first of a `context.Stage`.
"""

import uuid

import torch.distributed as dist
from torch.utils.weak import WeakIdKeyDictionary

from tpcompile.compat.distributed import store_of
from tpcompile.distributed import context

#: Keys are used again in turn. A rank that is more collectives ahead than this is not compared.
_KEYS = 64


class _Ledger:
    def __init__(self, group: dist.ProcessGroup) -> None:
        prefix = [uuid.uuid4().hex]  # a store may outlive its group
        dist.broadcast_object_list(prefix, group=group, group_src=0)
        self.store, self.count = dist.PrefixStore(prefix[0], store_of(group)), 0
        #: The entry that last stood under each key, and the stage of the last collective.
        self.entries = [""] * _KEYS
        self.stage: context.Stage | None = None


_ledgers = WeakIdKeyDictionary()


def enter(group: dist.ProcessGroup, signature: str, doing: str, always: bool) -> str | None:
    """Enter the group's next collective. If the earliest rank's has another signature, say what the two are doing."""
    if group not in _ledgers:
        if not always:  # opening one is a collective, for which a loss on the user's own group must not wait
            return None
        _ledgers[group] = _Ledger(group)
    ledger, stage = _ledgers[group], context.stage()
    is_first, ledger.stage, ledger.count = stage is not ledger.stage, stage, ledger.count + 1
    if not (always or is_first):
        return None
    if stage.is_read:  # gathering a head for its logits looks like gathering it for the next call
        signature, doing = f"read:{signature}", stage.doing
    key, own = ledger.count % _KEYS, f"rank {group.rank()} {doing or stage.doing}"
    try:
        entry = ledger.store.compare_set(str(key), ledger.entries[key], f"{ledger.count} {signature} {own}")
    except dist.DistError:  # the rank that hosts the store may have finished, and not be one of these
        return None
    ledger.entries[key] = entry.decode()
    count, first, what = ledger.entries[key].split(" ", 2)
    if int(count) != ledger.count or first == signature:
        return None
    ledger.store.set("parted", note := f"ranks are at a different block, as {what} while {own}")
    return note


def parted(group: dist.ProcessGroup) -> str | None:
    """Return the note of a rank that will not take part, if there is one."""
    store = _ledgers[group].store
    return store.get("parted").decode() if store.check(["parted"]) else None
