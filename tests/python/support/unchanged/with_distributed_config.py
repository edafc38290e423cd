"""transformers' own sharded loading, then a plain loop. With `--plain`, each rank does all the work alone."""

import torch
import torch.distributed as dist
import transformers
from common import RANKS, VOCABULARY, collate, language_model, options, record, samples
from transformers.distributed import DistributedConfig

given = options("--experts", "--tensor", "--replicas")
dist.init_process_group("gloo")
torch.manual_seed(0)
model = language_model(has_dropout=False)
if given.experts:
    sizes = {"hidden_size": 16, "moe_intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Qwen3MoeConfig(
        vocab_size=VOCABULARY,
        num_hidden_layers=2,
        num_experts=4,
        num_experts_per_tok=2,
        tie_word_embeddings=True,
        **sizes,
    )
    model = transformers.Qwen3MoeForCausalLM(config)
start = model.state_dict()
if dist.get_rank() == 0:
    model.save_pretrained(given.folder / "pretrained")
dist.barrier()

tp, copies = 1 + given.tensor, 1 + given.replicas
sizes = {"fsdp_size": RANKS // tp // copies, "tp_size": tp, "dp_replicate_size": copies, "ep_size": 1 + given.experts}
sharding = {} if given.plain else {"distributed_config": DistributedConfig(**sizes)}
model = transformers.AutoModelForCausalLM.from_pretrained(given.folder / "pretrained", **sharding).train()
optimizer, rows = torch.optim.SGD(model.parameters(), 0.1, foreach=False), samples(given.samples)
places = range(RANKS // tp) if given.plain else [dist.get_rank() // tp]
for step in range(given.steps):
    for place in places:
        loss = model(**collate([rows[step * RANKS + place]], is_random=False), use_cache=False).loss
        (loss / len(places)).backward()
    optimizer.step()
    optimizer.zero_grad()
record(model, given.folder, start=start)
