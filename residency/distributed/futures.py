"""What the workers hold for a run: its futures, and the blocks of data behind them."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from residency.distributed.blocks import Block, Distribution, Key
from residency.distributed.halo_exchange import Sent
from residency.ir.nodes import ValueId


class Futures:
    def __init__(self) -> None:
        self.futures: dict[Key, Any] = {}
        self.caches: set[Key] = set()
        self.distributions: dict[ValueId, Distribution] = {}
        self.sent: Sent = {}

    @property
    def blocks(self) -> list[Block]:
        outcomes = (distribution.outcomes for distribution in self.distributions.values())
        return list(itertools.chain(self.sent.values(), *outcomes))

    def keep_only(self, values: Collection[ValueId]) -> None:
        self.distributions = {
            key: distribution for key, distribution in self.distributions.items() if key in values
        }
        self.sent = {key: block for key, block in self.sent.items() if key[0] in values}
        self.release_tasks()

    def release_tasks(self) -> None:
        """Dask then drops every task and result that is neither a buffer cache nor a block."""
        for key in self.futures.keys() - self.caches - {block.key for block in self.blocks}:
            self.futures.pop(key).release()
        self.sent = {key: block for key, block in self.sent.items() if block.key in self.futures}

    def release_all(self) -> None:
        while self.futures:
            self.futures.popitem()[1].release()

    def locate(self, holders: Mapping[Key, Sequence[str]]) -> bool:
        """Take note of who has each block now. False if a computed value is no longer whole."""

        def found(block: Block) -> Block | None:
            own = holders.get(block.key, ())
            return block if block.owner in own else block._replace(owner=own[0]) if own else None

        self.sent = {key: now for key, block in self.sent.items() if (now := found(block))}
        before, self.distributions = self.distributions, {}
        for key, distribution in before.items():
            if all(outcomes := list(map(found, distribution.outcomes))):
                self.distributions[key] = distribution._replace(
                    outcomes=list(filter(None, outcomes))
                )
        return len(self.distributions) == len(before)
