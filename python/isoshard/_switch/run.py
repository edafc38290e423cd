"""What a reproducible run draws its random numbers from: its seed, and how many steps it has taken."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from .. import _C
from .._training import seeds
from .._wrap.runtime.reduction_tree import DEFAULT_FAN_IN, FanIn
from .step_size import StepSize, announce

_AT_THE_START = "the start of a step or of an epoch, in reproducible mode"


def _combined(given: dict[str, int]) -> int:
    """If the script gave all libraries the same seed, it is that."""
    numbers = [given.get(library, given["torch"]) for library in seeds.LIBRARIES]
    return numbers[0] if len(set(numbers)) == 1 else seeds.derive("seeds", *numbers)


@dataclass
class Run:
    seed: int
    declared_fan_in: FanIn | None
    micro_batches: int | None = None  # In a step, if the user has said.
    step: int = 0
    usual_fan_in: FanIn = DEFAULT_FAN_IN  # Where the user declares none. A resume takes the saved one.
    # A trainer's or Accelerate's, and that of the run which an optimizer's state was last loaded from.
    size: StepSize | None = None
    saved_size: dict[str, int] | None = None
    is_in_a_trainer: bool = False  # Then the trainer's adapter gives each step its size.
    # What `seed` was when the last step ended or a module was wrapped. It is for draws before the ranks next meet.
    settled_seed: int = field(init=False)
    # The last seed of each of `seeds.LIBRARIES` that has had one: rank 0's, which make `seed`, and this rank's.
    seeds: dict[str, int] = field(init=False)
    own_seeds: dict[str, int] = field(init=False)
    # Those that the script has given since the ranks last met.
    new_seeds: dict[str, int] = field(default_factory=dict)
    # The engine, and this rank's place in it, come from the unit that was wrapped or run last.
    engine: _C.Engine | None = None
    rank: int = 0
    ranks: int = 1

    def __post_init__(self) -> None:
        self.settled_seed, self.seeds, self.own_seeds = self.seed, {"torch": self.seed}, {"torch": self.seed}

    @property
    def fan_in(self) -> FanIn:
        return self.usual_fan_in if self.declared_fan_in is None else self.declared_fan_in

    @property
    def own_seed(self) -> int:
        """Outside micro-batches, this rank's generators follow it."""
        return _combined(self.own_seeds)

    @property
    def likely_seed(self) -> int:
        """The run's seed as far as this rank can tell alone. It is wrong if the ranks have just been seeded apart."""
        return _combined(self.seeds | self.new_seeds)

    def seed_for(self, purpose: str, *numbers: int, is_settled: bool = False) -> int:
        """As the engine's `Step::seed_for`, whose one number is k."""
        return seeds.derive(purpose, self.settled_seed if is_settled else self.seed, self.step, *numbers)

    @contextmanager
    def in_a_trainer(self, size: StepSize) -> Iterator[None]:
        announce(size.micro_batches, size.origin)
        self.size, self.is_in_a_trainer = size, True
        try:
            yield
        finally:
            self.is_in_a_trainer = False

    def share(self, text: str | bytes, purpose: str = _AT_THE_START) -> list[bytes]:
        """Collective. Each rank's."""
        own = text.encode() if isinstance(text, str) else text
        return [own] if self.engine is None or self.ranks == 1 else self.engine.share(purpose, own)

    def agree(self) -> None:
        """Collective. Takes rank 0's seeds and step."""
        self.seeds, self.step = json.loads(self.share(json.dumps([self.seeds | self.new_seeds, self.step]))[0])
        self.seed, self.new_seeds = _combined(self.seeds), {}

    def resume(self, seed: int, step: int, given: dict[str, int] | None) -> None:
        given = given or {"torch": seed}
        if self.own_seed == self.seed or self.ranks == 1:
            self.own_seeds = dict(given)
        self.seed = self.settled_seed = seed
        self.seeds, self.step, self.new_seeds = given, step, {}
