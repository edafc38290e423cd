"""Why FSDP2 in bf16 and DDP under autocast disagree on the embedding's gradient, and how to make them agree.

    torchrun --nproc-per-node 2 examples/embedding_mismatch.py [--plot errors.png]

It runs on GPUs if there is one, and otherwise on the CPU. docs/precision.md explains the output.
"""

import argparse
import functools
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.nn.attention.flex_attention import create_block_mask, create_mask, flex_attention
from torch.nn.parallel import DistributedDataParallel

import isoshard
from decoder import Attention, Decoder, token_losses
from ranks import is_first, say, take_device, whole

VOCABULARY, LENGTH, WINDOW = 512, 128, 32
TABLE = "tokens.weight"

DDP, FSDP2, ISOSHARD = "stock DDP, autocast", "stock FSDP2, bf16", "isoshard, bf16"
DDP_AS_FSDP2, FSDP2_AS_DDP = "stock DDP, accumulating in bf16", "stock FSDP2, accumulating in fp32"
SET_UPS = {
    DDP: (DDP, None),
    FSDP2: (FSDP2, None),
    DDP_AS_FSDP2: (DDP, torch.bfloat16),
    FSDP2_AS_DDP: (FSDP2, torch.float32),
    ISOSHARD: (ISOSHARD, None),
}

Gradients = dict[str, Tensor]


def sliding_window(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return (key <= query) & (query - key < WINDOW)


def masked_attention(device: torch.device) -> Attention:
    mask = create_mask(sliding_window, 1, 1, LENGTH, LENGTH, device)
    return lambda query, key, value: F.scaled_dot_product_attention(query, key, value, attn_mask=mask)


def choose_attention(device: torch.device) -> Attention:
    block_mask = create_block_mask(sliding_window, None, None, LENGTH, LENGTH, device)
    attention = functools.partial(flex_attention, block_mask=block_mask)
    probe = torch.zeros(1, 1, LENGTH, 16, device=device, requires_grad=True)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It warns that eager flex_attention is slow.
            attention(probe, probe, probe).sum().backward()  # type: ignore[union-attr]
    except NotImplementedError:
        say(f"This torch has no {device.type} backward for flex_attention: using SDPA with the same mask.")
        return masked_attention(device)
    return attention  # type: ignore[return-value]


def build(attention: Attention, device: torch.device) -> Decoder:
    torch.manual_seed(0)
    return Decoder(width=32, layers=1, context=LENGTH, vocabulary=VOCABULARY, attention=attention).to(device)


def zipf_tokens(rank: int, rows: int) -> Tensor:
    """Token n is 1/n as frequent as the first, as words are in text."""
    generator = torch.Generator().manual_seed(rank)
    frequencies = 1 / torch.arange(1, VOCABULARY + 1)
    return torch.multinomial(frequencies, rows * (LENGTH + 1), replacement=True, generator=generator).view(rows, -1)


def backward(run: Callable[[Tensor], Tensor], tokens: Tensor, autocast: bool = False) -> None:
    with torch.autocast(tokens.device.type, torch.bfloat16, enabled=autocast):
        loss = token_losses(run(tokens[:, :-1]), tokens[:, 1:]).sum()
    loss.backward()


def gradients_of(model: nn.Module) -> Gradients:
    return {name: whole(p.grad).double() for name, p in model.named_parameters() if p.grad is not None}


def gradients_under(set_up: str, model: Decoder, tokens: Tensor, mesh: DeviceMesh, compiled: bool) -> Gradients:
    engine, accumulation = SET_UPS[set_up]
    run: Callable[[Tensor], Tensor] = model
    if engine == DDP:
        run = DistributedDataParallel(model)
    else:
        library = fsdp if engine == FSDP2 else isoshard
        library.fully_shard(model, mesh=mesh, mp_policy=library.MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    if accumulation is not None:
        isoshard.set_embedding_accumulation(model, accumulation)
    torch.compiler.reset()
    backward(torch.compile(run) if compiled else run, tokens, autocast=engine == DDP)
    return gradients_of(model)


def relative(error: Tensor, exact: Tensor) -> float:
    return (error.norm() / exact.norm()).item()


def report(results: dict[str, Gradients], exact: Gradients) -> None:
    """Errors are relative, against fp64. Differences are the largest absolute ones."""
    errors = {name: relative(result[TABLE] - exact[TABLE], exact[TABLE]) for name, result in results.items()}
    row = "{:34} {:>15} {:>6} {:>12} {:>18} {:>11}".format
    say(row("", "embedding error", "x DDP", "worst other", "max diff from DDP", "from FSDP2"))
    for name, result in results.items():
        others = max(relative(result[key] - exact[key], exact[key]) for key in exact if key != TABLE)
        differences = [f"{(result[TABLE] - results[peer][TABLE]).abs().max():.3f}" for peer in (DDP, FSDP2)]
        say(row(name, f"{errors[name]:.2e}", f"{errors[name] / errors[DDP]:.2f}", f"{others:.2e}", *differences))

    # These three runs have the same forward and the same upstream gradients, so each difference is one cause.
    summing = relative(results[FSDP2][TABLE] - results[FSDP2_AS_DDP][TABLE], exact[TABLE])
    rounding = relative(results[FSDP2_AS_DDP][TABLE] - results[ISOSHARD][TABLE], exact[TABLE])
    say(
        f"FSDP2's embedding error: {summing:.2e} from summing in bf16, {rounding:.2e} from rounding the result to bf16."
    )


def plot(file: Path, results: dict[str, dict[str, Gradients]], exact: Tensor, counts: Tensor) -> None:
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(1, len(results), figsize=(5 * len(results), 3.8), sharey=True, squeeze=False)
    for panel, (mode, by_set_up) in zip(panels[0], results.items(), strict=True):
        for name, marker in ((FSDP2, "o"), (DDP, "s"), (ISOSHARD, "x")):
            errors = ((by_set_up[name][TABLE] - exact).norm(dim=1) / exact.norm(dim=1)).cpu()
            panel.loglog(counts[counts > 0], errors[counts > 0], marker, markersize=3, alpha=0.6, label=name)
        panel.set(title=f"{mode}, {exact.device.type.upper()}", xlabel="times the token occurs in the step")
    panels[0, 0].set(ylabel="relative error of the token's row")
    panels[0, 0].legend()
    figure.tight_layout()
    figure.savefig(file, dpi=110)


def main(arguments: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    device_type, backend = take_device()
    torch.use_deterministic_algorithms(False)  # The mismatch is shown as people meet it.
    dist.init_process_group(backend)
    ranks = dist.get_world_size()
    mesh, device = init_device_mesh(device_type, (ranks,)), torch.device(device_type)
    attention = choose_attention(device)
    batches = [zipf_tokens(rank, arguments.rows).to(device) for rank in range(ranks)]

    reference = build(masked_attention(device), device).double()
    for batch in batches:
        backward(reference, batch)
    exact = {name: gradient / ranks for name, gradient in gradients_of(reference).items()}

    results = {}
    for mode in arguments.modes:
        say(f"\n{mode.capitalize()}, on {device.type.upper()}, {arguments.rows * LENGTH} tokens a rank")
        mine, compiled = batches[dist.get_rank()], mode == "compiled"
        results[mode] = {
            name: gradients_under(name, build(attention, device), mine, mesh, compiled) for name in SET_UPS
        }
        report(results[mode], exact)
    if device.type == "cpu":
        say("\nThese are CPU figures. The eager one is not what a GPU run or a compiled run suffers.")
    if arguments.plot and is_first():
        counts = torch.cat(batches)[:, :-1].flatten().bincount(minlength=VOCABULARY).cpu()
        plot(arguments.plot, results, exact[TABLE], counts)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--modes", nargs="+", choices=["eager", "compiled"], default=["eager", "compiled"])
    parser.add_argument("--rows", type=int, default=32, help=f"sequences of {LENGTH} tokens on each rank")
    parser.add_argument("--plot", type=Path, help="draw error against token frequency (needs matplotlib)")
    main(parser.parse_args())
