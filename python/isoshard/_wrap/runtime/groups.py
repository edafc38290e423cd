"""Those of a unit's parameters that lie on one mesh. A unit has several if its experts have a mesh of their own."""

from torch.distributed import fsdp

from ... import _C
from ..parameters.placing import Placing
from ..parameters.store import ModuleStore
from ..precision.policies import precision_of
from .engines import engine_for, group_of, lend_subgroups, require_supported


class Group:
    core: _C.Unit  # A handle on this group alone. Its unit sets it.

    def __init__(self, label: str, placing: Placing, policy: fsdp.MixedPrecisionPolicy) -> None:
        precision, device = precision_of(policy), placing.cut.compute_device
        require_supported(placing.mesh)
        self.process_group = group_of(placing.mesh)
        lend_subgroups(placing.mesh)
        self.engine = engine_for(placing.mesh, device=device)
        self.store = ModuleStore(label, placing, policy)
        self.options = _C.GroupOptions(
            self.engine, self.store, placing.is_replicated, precision, placing.replicas, device
        )

    def configure(self, **changes: object) -> None:
        """Sets fields of the engine's `Behaviour`."""
        behaviour = self.core.behaviour()
        for name, value in changes.items():
            setattr(behaviour, name, value)
        self.core.set_behaviour(behaviour)
