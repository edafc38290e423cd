"""What a reproducible run draws its random numbers from: its seed, and how many steps it has taken."""

import json
from dataclasses import dataclass, field

from .. import _C
from .._training import seeds
from .._wrap.runtime.reduction_tree import FanIn

_PURPOSE = "the start of a step or of an epoch, in reproducible mode"


@dataclass
class Run:
    seed: int
    fan_in: FanIn
    step: int = 0
    # What `seed` was when the last step ended or a module was wrapped. It is for draws before the ranks next meet.
    settled_seed: int = field(init=False)
    # The script's last seed on this rank. Outside micro-batches, the generators follow it.
    own_seed: int = field(init=False)
    # From `torch.manual_seed`. Rank 0's replaces `seed` when the ranks next meet.
    offered_seed: int | None = None
    # The engine, and this rank's place in it, come from the unit that was wrapped or run last.
    engine: _C.Engine | None = None
    rank: int = 0
    ranks: int = 1

    def __post_init__(self) -> None:
        self.settled_seed = self.own_seed = self.seed

    def seed_for(self, purpose: str, *numbers: int, is_settled: bool = False) -> int:
        """As the engine's `Step::seed_for`, whose one number is k."""
        return seeds.derive(purpose, self.settled_seed if is_settled else self.seed, self.step, *numbers)

    def share(self, text: str) -> list[bytes]:
        """Collective. Each rank's."""
        own = text.encode()
        return [own] if self.engine is None or self.ranks == 1 else self.engine.share(_PURPOSE, own)

    def agree(self, remark: int | None = None) -> set[int | None]:
        """Collective. Takes rank 0's seed and step, and returns the ranks' remarks."""
        messages = self.share(
            json.dumps([self.seed if self.offered_seed is None else self.offered_seed, self.step, remark])
        )
        self.seed, self.step, _ = json.loads(messages[0])
        self.offered_seed = None
        return {json.loads(message)[2] for message in set(messages)}

    def resume(self, seed: int, step: int) -> None:
        if self.own_seed == self.seed or self.ranks == 1:
            self.own_seed = seed
        self.seed = self.settled_seed = seed
        self.step, self.offered_seed = step, None
