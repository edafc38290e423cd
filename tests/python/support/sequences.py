"""Plays a sequence of what users do on a wrapped model and on plain PyTorch, and compares every state bit for bit."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import isoshard
from checks import assert_same_bits, device, rank, ranks, whole_copies

WIDTH, TOKENS = 7, 11


class Planted(Exception):
    pass


class Network(nn.Module):
    """Its first block runs twice, and one parameter is used by only some micro-batches."""

    def __init__(self, dtype, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.dtype, self.reentrant = dtype, reentrant
        self.embed = nn.Embedding(TOKENS, WIDTH)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(4))
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.rare = nn.Parameter(torch.randn(1, WIDTH))

    def forward(self, tokens, uses_rare):
        # A reentrant checkpoint gives no gradients unless an input needs one.
        x = self.embed(tokens).to(self.dtype) + torch.zeros((), dtype=self.dtype, requires_grad=True)
        x = self.blocks[0](x)
        for block in self.blocks[1:]:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return (self.blocks[0](x) * self.gain + (self.rare if uses_rare else 0)).float()


NAMES = [name for name, _ in Network(torch.float32).named_parameters()]
BLOCK_WEIGHTS = [name for name in NAMES if name.startswith("blocks") and name.endswith("weight")]


def _sum(terms):
    terms = [term for term in terms if term is not None]
    return functools.reduce(torch.add, terms) if terms else None


class Plain:
    """One process that runs every rank's micro-batches, and adds them up as docs/numerics.md says."""

    def __init__(self, dtype, divisor):
        self.model, self.divisor = Network(dtype), divisor
        self.parameters = dict(self.model.named_parameters())
        self.optimizer = torch.optim.SGD(self.parameters.values(), 2**-4, momentum=0.5)
        self.forget_kept()

    def forget_kept(self):
        self.kept = [dict.fromkeys(NAMES) for _ in range(ranks())]

    def keeps_any(self):
        return any(term is not None for kept in self.kept for term in kept.values())

    def __call__(self, *inputs):
        cast = {name: p.to(self.model.dtype) for name, p in self.parameters.items() if name != "embed.weight"}
        return torch.func.functional_call(self.model, cast, inputs)

    def local_gradients(self, loss, names):
        wanted = [name for name in names if self.parameters[name].requires_grad]
        found = (
            torch.autograd.grad(loss, [self.parameters[name] for name in wanted], allow_unused=True) if wanted else []
        )
        return dict.fromkeys(NAMES) | dict(zip(wanted, found, strict=True))

    def backward(self, losses, names, synchronises):
        for kept, loss in zip(self.kept, losses, strict=True):
            kept.update({name: _sum([kept[name], term]) for name, term in self.local_gradients(loss, names).items()})
        if not synchronises:
            return
        for name, parameter in self.parameters.items():
            terms = [kept[name] for kept in self.kept if kept[name] is not None]
            if terms:
                parameter.grad = _sum([parameter.grad, *(terms if self.divisor == 1 else [_sum(terms) / self.divisor])])
        self.forget_kept()


class Player:
    """Each public method is one thing that a user does. One that makes no sense in the present state does nothing."""

    def __init__(self, strategy, dtype, reentrant, mean, folder):
        self.is_replicated, self.folder = strategy == "replicate", folder
        self.plain, self.model = Plain(dtype, ranks() if mean else 1), Network(dtype, reentrant)
        options = {"mp_policy": isoshard.MixedPrecisionPolicy(dtype)}
        if strategy == "hsdp":
            options["mesh"] = init_device_mesh(device(), (2, ranks() // 2) if ranks() % 2 == 0 else (ranks(), 1))
        for module in [*self.model.blocks, self.model]:
            if self.is_replicated:
                isoshard.replicate(module, **options)
            else:
                isoshard.fully_shard(
                    module, reshard_after_forward={"full": True, "zero2": False}.get(strategy), **options
                )
        if not mean:
            isoshard.set_gradient_reduce_sum(self.model)
        self.parameters = dict(self.model.named_parameters())
        self.optimizer = torch.optim.SGD(self.parameters.values(), 2**-4, momentum=0.5)
        self.synchronises, self.batches = True, 0
        self.graphs, self.hooks, self.saved = [], {}, None

    def play(self, actions):
        for number, (name, *arguments) in enumerate(actions):
            try:
                getattr(self, name)(*arguments)
                self._compare()
            except Exception as error:
                raise AssertionError(f"after action {number}, {name}{tuple(arguments)}") from error

    def _compare(self):
        expected = {}
        for name, parameter in self.plain.parameters.items():
            own = self.plain.kept[rank()][name] if self.is_replicated else None
            expected |= {name: parameter.detach(), f"{name}.grad": _sum([parameter.grad, own])}
        actual = {name: p.detach() for name, p in self.parameters.items()}
        actual |= {f"{name}.grad": p.grad for name, p in self.parameters.items()}
        assert_same_bits(whole_copies(actual), expected)

    def _next_inputs(self):
        """For each rank. Under DDP's rules, replicas that keep gradients for different parameters drift apart."""
        self.batches += 1
        numbers = [self.batches * ranks() + place for place in range(ranks())]
        return [(torch.arange(n, n + 6) ** 2 % TOKENS, n % 3 == 0 and not self.is_replicated) for n in numbers]

    def _both(self, name):
        return self.parameters[name], self.plain.parameters[name]

    def forward(self):
        inputs = self._next_inputs()
        ours, theirs = self.model(*inputs[rank()]), [self.plain(*each) for each in inputs]
        assert_same_bits({"output": ours}, {"output": theirs[rank()]})
        self.graphs = [*self.graphs[-2:], (ours.square().sum(), [output.square().sum() for output in theirs])]

    def backward(self, place, only):
        if not self.graphs:
            self.forward()
        ours, theirs = self.graphs.pop(place % len(self.graphs))
        only = [name for name in only if self.parameters[name].requires_grad and not self.model.reentrant]
        # A backward that reaches no unit is not one of the engine's.
        only = only if set(only) - {"rare"} else []
        ours.backward(inputs=[self.parameters[name] for name in only] or None)
        self.plain.backward(theirs, only or NAMES, self.synchronises)

    def settle(self):
        """Enough alike for the next forward and backward to be replayed."""
        self.graphs.clear()
        for _ in range(3):
            self.backward(0, [])

    def local_gradient(self, name):
        if self.model.reentrant or not self.parameters[name].requires_grad or name == "rare":
            return
        self.forward()
        ours, theirs = self.graphs.pop()
        (gradient,) = torch.autograd.grad(ours, self.parameters[name], allow_unused=True)
        assert_same_bits({name: gradient}, {name: self.plain.local_gradients(theirs[rank()], [name])[name]})
        # As under FSDP2, it exchanges what earlier backwards have kept.
        self.plain.backward(theirs, [], self.synchronises)

    def evaluate(self, mode):
        inputs = self._next_inputs()[rank()]
        with getattr(torch, mode)():
            assert_same_bits({"output": self.model(*inputs)}, {"output": self.plain(*inputs)})

    def evaluate_frozen(self):
        """As DPO's reference pass does. It reaches whichever tensors the modules show at the moment."""
        trained = [name for name, parameter in self.parameters.items() if parameter.requires_grad]
        self.model.requires_grad_(False)
        self.evaluate("no_grad")
        for name in trained:
            self.model.get_parameter(name).requires_grad_(True)
        self.reshard()

    def set_synchronisation(self, is_on, reshards):
        self.synchronises = is_on
        self.model.set_requires_gradient_sync(is_on)
        if not self.is_replicated:
            self.model.set_reshard_after_backward(reshards)

    def zero_grad(self, by, set_to_none):
        if by == "loop":
            for parameter in self.parameters.values():
                parameter.grad = None
        else:
            getattr(self, by).zero_grad(set_to_none)
        for name, parameter in self.plain.parameters.items():
            is_shown = parameter.grad is not None or (self.is_replicated and self.plain.kept[rank()][name] is not None)
            parameter.grad = torch.zeros_like(parameter) if is_shown and not set_to_none and by != "loop" else None
        self.plain.forget_kept()

    def set_trainable(self, name, is_trainable):
        # A recomputation must see what its forward saw.
        if self.model.reentrant is not None or is_trainable:
            self.graphs.clear()
        for parameter in self._both(name):
            parameter.requires_grad_(is_trainable)

    def write(self, name, how):
        self.graphs.clear()
        for parameter in self._both(name):
            with torch.no_grad():
                if how == "rebind":
                    parameter.data = parameter.data * -0.5
                else:
                    (parameter.data if how == "data" else parameter).mul_(-0.5)

    def write_during_forward(self, name, how, where):
        """Before its own layer, a gathered copy is written to. Earlier, shards that may be prefetched are."""
        if where == "layer" and self.model.dtype != torch.float32:
            return  # A late write to a cast copy is refused.
        self.graphs.clear()
        self.reshard()
        layer, block = self.model.get_submodule(name.removesuffix(".weight")), int(name.split(".")[1])

        def change(weight):
            target = weight.data if how == "data" else weight
            target[1:3].zero_() if where == "layer" else target.mul_(-0.5)

        def hook(*_):
            handle.remove()
            change(layer.weight)

        earlier = self.model.embed if block < 2 else self.model.blocks[block - 1]
        handle = (layer if where == "layer" else earlier).register_forward_pre_hook(hook)
        with torch.no_grad():
            change(self.plain.parameters[name])
        self.evaluate("no_grad")

    def toggle_hook(self, name):
        if name in self.hooks:
            for handle in self.hooks.pop(name):
                handle.remove()
        elif self.parameters[name].requires_grad:
            self.hooks[name] = [p.register_hook(lambda gradient: gradient.clamp(-0.25, 0.5)) for p in self._both(name)]

    def step(self):
        if not self.plain.keeps_any():
            self.graphs.clear()
            self.optimizer.step()
            self.plain.optimizer.step()
        elif not self.is_replicated and any(self.plain.kept[0][name] is not None for name in NAMES if name != "rare"):
            with pytest.raises(RuntimeError, match="the optimizer cannot see"):
                self.optimizer.step()

    def fail(self, phase, block, error):
        def strike(*_):
            raise KeyboardInterrupt if error == "interrupt" else Planted

        def strike_later(module, inputs, output):
            if output.requires_grad:
                output.register_hook(strike)

        hook = strike if phase == "forward" else strike_later
        with self.model.blocks[block][0].register_forward_hook(hook), pytest.raises((Planted, KeyboardInterrupt)):
            self.model(*self._next_inputs()[rank()]).sum().backward()
        if phase == "backward":
            self.zero_grad("model", True)

    def unshard(self, block):
        if not self.is_replicated:
            self.model.blocks[block].unshard()

    def reshard(self):
        for module in [] if self.is_replicated else [self.model, *self.model.blocks]:
            module.reshard()

    def save(self):
        isoshard.save(self.folder, self.model, self.optimizer)
        self.saved = copy.deepcopy((self.plain.model.state_dict(), self.plain.optimizer.state_dict()))

    def load(self):
        if self.saved is None:
            return
        self.graphs.clear()
        isoshard.load(self.folder, self.model, self.optimizer)
        self.plain.model.load_state_dict(self.saved[0])
        self.plain.optimizer.load_state_dict(copy.deepcopy(self.saved[1]))
        self.plain.forget_kept()


def play(set_up, actions, folder):
    ending = [("set_synchronisation", True, True), ("backward", 0, []), ("step",), ("forward",)]
    Player(**set_up, folder=folder).play([*actions, *ending])
