"""What the scripts here share. They are written for stock PyTorch, and know nothing of isoshard."""

import argparse
import copy
import os
from pathlib import Path

import torch
import transformers
from torch.distributed.tensor import DTensor

RANKS = int(os.environ.get("WORLD_SIZE") or os.environ.get("RANKS_TO_START", 1))
MICRO_BATCHES, BATCH_SIZE, VOCABULARY = 12, 2, 50
ACCUMULATION = MICRO_BATCHES // RANKS

_start = {}


def options(*flags):
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--resume")
    # An epoch then ends with a step of five micro-batches, of which the last is short.
    parser.add_argument("--samples", type=int, default=33)
    parser.add_argument("--steps", type=int, default=4)
    for flag in ("--plain", "--ddp", "--gpu", *flags):
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--ledger")
    given = parser.parse_args()
    os.environ.update({"ISOSHARD_LEDGER": given.ledger} if given.ledger else {})
    return given


def allow_fsdp_on_cpu():
    """Accelerate turns it off for CPU ranks, and a run on stock FSDP2 needs it."""
    import accelerate

    start = accelerate.state.AcceleratorState.__init__

    def init(state, *arguments, fsdp_plugin=None, **options):
        start(state, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None:
            state.distributed_type = accelerate.PartialState().distributed_type = accelerate.DistributedType.FSDP
            state.fsdp_plugin = fsdp_plugin

    accelerate.state.AcceleratorState.__init__ = init


def samples(count):
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(4, 12, (count,), generator=generator).tolist()
    return [{"input_ids": torch.randint(3, VOCABULARY, (length,), generator=generator).tolist()} for length in lengths]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count, is_divided=False):
        self.rows = samples(count)[int(os.environ["RANK"]) :: RANKS] if is_divided else samples(count)

    def __iter__(self):
        return iter(self.rows)


def collate(rows, is_random=True):
    """It pads, and hides some tokens at random."""
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    hidden = torch.rand(tokens.shape) < (0.2 if is_random else 0)
    labels = tokens.masked_fill(tokens == 0, -100)
    return {"input_ids": tokens.masked_fill(hidden, 1), "attention_mask": (tokens != 0).long(), "labels": labels}


def language_model(has_dropout=True):
    sizes = {"hidden_size": 16, "intermediate_size": 22, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, tie_word_embeddings=True, attention_dropout=0.1 * has_dropout, use_cache=False, **sizes
    )
    model = transformers.LlamaForCausalLM(config)
    _start.update(_start or copy.deepcopy(model.state_dict()))
    return model


def record(model, folder, **more):
    state = {name: (v.full_tensor() if isinstance(v, DTensor) else v).cpu() for name, v in model.state_dict().items()}
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        more["is_on_isoshard"] = any(hasattr(module, "_isoshard_unit") for module in model.modules())
        folder.mkdir(exist_ok=True)
        torch.save({"start": _start, "weights": state, **more}, folder / "result.pt")
