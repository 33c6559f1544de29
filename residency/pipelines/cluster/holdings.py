"""What the workers hold for a run: its futures, and the blocks of data behind them."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from residency.graph.nodes import ValueId
from residency.pipelines.cluster.blocks import Block, Key, Stock
from residency.pipelines.cluster.supplies import Sent


class Holdings:
    def __init__(self) -> None:
        self.futures: dict[Key, Any] = {}
        self.shelves: set[Key] = set()
        self.stocks: dict[ValueId, Stock] = {}
        self.sent: Sent = {}

    @property
    def blocks(self) -> list[Block]:
        outcomes = (stock.outcomes for stock in self.stocks.values())
        return list(itertools.chain(self.sent.values(), *outcomes))

    def keep_only(self, values: Collection[ValueId]) -> None:
        self.stocks = {key: stock for key, stock in self.stocks.items() if key in values}
        self.sent = {key: block for key, block in self.sent.items() if key[0] in values}
        self.release_tasks()

    def release_tasks(self) -> None:
        """Dask then drops every task and result that is neither a shelf nor a block."""
        for key in self.futures.keys() - self.shelves - {block.key for block in self.blocks}:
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
        before, self.stocks = self.stocks, {}
        for key, stock in before.items():
            if all(outcomes := list(map(found, stock.outcomes))):
                self.stocks[key] = stock._replace(outcomes=list(filter(None, outcomes)))
        return len(self.stocks) == len(before)
