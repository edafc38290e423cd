"""Whether the switch gives one hash on 1, 2 and 4 ranks, for an FSDP2 script with bf16, flash attention and dropout.

    python benchmarks/one_hash.py [--compile]

Batches differ in length, and the four ranks count as two hosts. Each run keeps a ledger, and has a compiler's cache of
its own, so that none takes another's kernels. It exits 1 unless the hashes and the ledgers agree.
"""

import argparse
import contextlib
import hashlib
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

RANK_COUNTS = (1, 2, 4)
STEPS, MICRO_BATCHES = 3, 8


def train(device: str, compiles: bool) -> None:
    import torch
    import torch.distributed as dist
    import transformers
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.nn.attention import SDPBackend, sdpa_kernel

    import devices

    os.environ["ISOSHARD_HOST"] = f"host {int(os.environ['RANK']) // 2}"
    devices.take(device)
    devices.join_launched_ranks(device)
    # Flash attention's backward splits a sequence this long among blocks, so the order of their sum can show.
    width, lengths = (256, (2048, 1100, 1100)) if device == "cuda" else (16, (9, 5, 5))
    torch.manual_seed(0)
    sizes = {"vocab_size": 1000, "hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, attention_dropout=0.1, tie_word_embeddings=True)
    model = transformers.LlamaForCausalLM(config)
    for block in model.model.layers if compiles else ():
        block.compile()
    for module in [*model.model.layers, model]:
        fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    optimizer = torch.optim.AdamW(model.parameters(), fused=device != devices.SIMULATED)
    for step in range(STEPS):
        mine = range(dist.get_rank(), MICRO_BATCHES, dist.get_world_size())
        for k in mine:
            generator = torch.Generator("cpu").manual_seed(step * MICRO_BATCHES + k)
            tokens = torch.randint(1000, (2, lengths[k % 3]), generator=generator, device="cpu").to(device)
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if device == "cuda" else contextlib.nullcontext():
                loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            (loss / len(mine)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    weights = torch.cat([parameter.detach().full_tensor().flatten() for parameter in model.parameters()]).cpu()
    if not weights.isfinite().all():
        raise SystemExit("The weights are not finite.")
    if dist.get_rank() == 0:
        print(hashlib.sha256(weights.numpy().tobytes()).hexdigest()[:16])
    dist.destroy_process_group()


def hash_on(ranks: int, folder: str) -> str:
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    switch = ["-m", "isoshard", "run", "--reproducible", "--fan-in=2"]
    own = {"ISOSHARD_LEDGER": f"{folder}/{ranks}.ledger", "TORCHINDUCTOR_CACHE_DIR": f"{folder}/{ranks}"}
    command = [sys.executable, *torchrun, *switch, *sys.argv]
    result = subprocess.run(command, env=os.environ | own, stdout=subprocess.PIPE, text=True)
    print(f"On {ranks}: {result.stdout.strip()}", flush=True)
    if result.returncode != 0:
        raise SystemExit(f"The run on {ranks} ranks failed.")
    return result.stdout.split()[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "simulated", "cpu"], default="cuda")
    parser.add_argument("--compile", action="store_true")
    arguments = parser.parse_args()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return train(arguments.device, arguments.compile)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(3 if arguments.device == "cuda" else 1) as pool:

        def diverge(ranks: int) -> int:
            ledgers = [f"{folder}/{count}.ledger" for count in (1, ranks)]
            return subprocess.run([sys.executable, "-m", "isoshard", "diverge", *ledgers]).returncode

        hashes = set(pool.map(lambda ranks: hash_on(ranks, folder), RANK_COUNTS))
        if any(list(pool.map(diverge, RANK_COUNTS[1:]))) or len(hashes) > 1:
            raise SystemExit("The runs differ.")


if __name__ == "__main__":
    main()
