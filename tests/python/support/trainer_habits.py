"""Scripts for Trainer, Lightning and Accelerate that are composed from their options. They know nothing of isoshard.

A habit is a name with the arguments that it gives the trainer. Some change the script instead, and have none.
"""

import copy
import itertools
import logging
import os
import random
import warnings

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, WeightedRandomSampler

from checks import rank, ranks, switch_on, whole

BATCH, VOCABULARY, SAVED_STEP = 2, 20, 2
SAMPLES = 27  # Fourteen batches, of which the last is short.
EVALUATING = {"eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 2}
SHARDED = {"fsdp": True, "fsdp_config": {"version": 2}}

TRAINER = {
    "fsdp": SHARDED,
    "sharded saves": {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}},
    "a fraction of an epoch": {"num_train_epochs": 1.6},
    "max steps": {"max_steps": 5},
    "warm-up": {"warmup_steps": 0.3, "lr_scheduler_type": "cosine"},
    "plateau": EVALUATING
    | {"lr_scheduler_type": "reduce_lr_on_plateau", "metric_for_best_model": "loss"}
    | {"lr_scheduler_kwargs": {"patience": 0, "threshold": 0.05}},
    "best model": EVALUATING
    | {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True},
    "early stopping": EVALUATING | {"metric_for_best_model": "loss", "restore_callback_states_from_checkpoint": True},
    "metrics": EVALUATING | {"include_for_metrics": ["inputs", "loss"], "eval_accumulation_steps": 1},
    "late evaluation": {"eval_strategy": "epoch", "eval_delay": 2, "eval_on_start": True, "prediction_loss_only": True},
    "gathered objects": {"eval_use_gather_object": True},
    "adam": {"optim": "adamw_torch", "weight_decay": 0.1, "adam_beta1": 0.8, "adam_beta2": 0.9, "adam_epsilon": 1e-4},
    "clipping": {"max_grad_norm": 0.1},
    "own tokens": {"average_tokens_across_devices": False},
    "smoothing": {"label_smoothing_factor": 0.1},
    "bf16": {"bf16": True},
    "recomputing": {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": False}},
    "noisy embeddings": {"neftune_noise_alpha": 5.0},
    "counting tokens": {"include_num_input_tokens_seen": "non_padding"},
    "seeds": {"seed": 3, "data_seed": 4, "full_determinism": True},
    "drop last": {"dataloader_drop_last": True},
    "workers": {"dataloader_num_workers": 1, "dataloader_persistent_workers": True, "dataloader_in_order": False}
    | {"dataloader_multiprocessing_context": "fork", "dataloader_prefetch_factor": 3},
    "in order": {"train_sampling_strategy": "sequential"},
    "by length": {"train_sampling_strategy": "group_by_length"},
    "rebalanced": {"train_sampling_strategy": "batch_rebalance"},
    "accelerate's options": {"accelerator_config": {"dispatch_batches": True, "even_batches": False}},
    "an unseeded sampler": {"accelerator_config": {"use_seedable_sampler": False}},
    "ddp's options": {"ddp_find_unused_parameters": True, "ddp_bucket_cap_mb": 1, "ddp_broadcast_buffers": False},
    "stream": {"max_steps": 7},
    **{name: {} for name in ("dropout", "own generator", "mean loss", "own loader", "spare layer", "short epochs")},
    # These are refused.
    "split batches": {"accelerator_config": {"split_batches": True}, "per_device_train_batch_size": 12},
    "finding the batch size": {"auto_find_batch_size": True},
    "metrics by wave": EVALUATING | {"eval_do_concat_batches": False, "metric_for_best_model": "loss"},
    "gathering": {},
    "generating": {},
    "a kept world size": {},
    "adversarial": {},
}
LIGHTNING = {
    "a fraction of an epoch": {"limit_train_batches": 0.6},
    "a few batches": {"limit_train_batches": 9, "limit_val_batches": 3},
    "max steps": {"max_steps": 5},
    "early stopping": {"max_epochs": 4, "min_epochs": 2, "min_steps": 3},
    "validating often": {"val_check_interval": 5},
    "validating across epochs": {"val_check_interval": 4, "check_val_every_n_epoch": None},
    "no sanity check": {"num_sanity_val_steps": 0},
    "clipping": {"gradient_clip_val": 0.1},
    "clipping values": {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"},
    "bf16": {"precision": "bf16-mixed"},
    "overfitting": {"overfit_batches": 7},
    "reloading": {"reload_dataloaders_every_n_epochs": 1},
    "own sampler": {"use_distributed_sampler": False},
    "cudnn's options": {"deterministic": True, "benchmark": False},
    "one cycle": {},
    **{name: {} for name in ("sharded", "shuffled", "weighted", "stream", "two loaders", "the shorter", "the longer")},
    **{name: {} for name in ("dropout", "own generator", "batch norm", "plateau", "training plateau", "collecting")},
    **{
        name: {}
        for name in (
            "torchmetrics",
            "by index",
            "augmenting",
            "reading gradients",
            "no loader",
            "two validations",
            "spare layer",
        )
    },
    # These are refused.
    "averaging in a hook": {},
    "manual": {},
    "clipping each backward": {},
    "monitoring a metric of training": {},
    "a part for each rank": {},
    "gathering": {},
}
ACCELERATE = {
    "bf16": {"mixed_precision": "bf16"},
    "a schedule": {"step_scheduler_with_optimizer": False},
    "a short validation with a graph": {},
    "skipping by hand": {},
    "a seedable sampler": {"dataloader_config": {"use_seedable_sampler": True, "even_batches": False}},
    **{name: {} for name in ("shuffled", "weighted", "stream", "two loaders", "short epochs", "rebuilding", "dropout")},
    **{name: {} for name in ("own generator", "batch norm", "plateau", "set_epoch", "multiplied steps")},
    # These are refused.
    "split batches": {"dataloader_config": {"split_batches": True}},
    "a prepared schedule": {},
    "steps across epochs": {},
    "a hasty schedule": {},
}
REFUSED = {
    "split batches": "split_batches",
    "finding the batch size": "auto_find_batch_size",
    "metrics by wave": "eval_do_concat_batches",
    "gathering": "--allow collectives",
    "generating": "--allow generation",
    "a kept world size": "reads the world size",
    "averaging in a hook": "--allow batch-hooks",
    "manual": "--allow mean",
    "clipping each backward": "--allow gradients",
    "adversarial": "--allow gradients",
    "monitoring a metric of training": "--allow monitor",
    "a part for each rank": "give every rank the whole dataset",
    "a prepared schedule": "--allow schedule",
    "a hasty schedule": "between two micro-batches",
    "steps across epochs": "goes on after the end of an epoch",
}
# The trainers themselves cannot combine these.
CLASHES = [
    *({"stream", other} for other in ("by length", "rebalanced", "in order", "short epochs", "metrics", "overfitting")),
    *({"rebalanced", other} for other in ("accelerate's options", "own loader")),
    {"plateau", "warm-up"},
    {"sharded", "the longer"},  # Some micro-batches would run a unit twice, which isoshard refuses.
]
# With any of these, the switch may draw other numbers than the plain script, or round in other places.
RANDOM = {"dropout", "own generator", "noisy embeddings", "bf16", "by length", "an unseeded sampler", "own loader"}
RANDOM |= {"shuffled", "weighted", "augmenting", "own sampler", "batch norm"}


def samples(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 9, (count,), generator=generator).tolist()
    return [{"input_ids": torch.randint(2, VOCABULARY, (n,), generator=generator).tolist()} for n in lengths]


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class Batches:
    def __init__(self, loader):
        self.batches = list(loader)

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return iter(copy.deepcopy(self.batches))


class Collator:
    def __init__(self, habits):
        self.generator = np.random.default_rng(7) if "own generator" in habits else None

    def __call__(self, rows):
        tokens = nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
        hidden = torch.tensor(self.generator.random(tokens.shape) < 0.3) if self.generator else tokens < 0
        labels = tokens.masked_fill(tokens == 0, -100)
        return {"input_ids": tokens.masked_fill(hidden, 1), "attention_mask": (tokens != 0).long(), "labels": labels}


class Network(nn.Module):
    def __init__(self, habits):
        super().__init__()
        norm = nn.BatchNorm1d(8) if "batch norm" in habits else nn.Identity()
        dropout = nn.Dropout(0.2 * ("dropout" in habits))
        self.layers = nn.Sequential(nn.Embedding(VOCABULARY, 8), norm, dropout, nn.Linear(8, VOCABULARY))

    def forward(self, batch):
        return F.cross_entropy(self.layers(batch["input_ids"].flatten()), batch["labels"].roll(1, 1).flatten())


def loader_of(habits, count=SAMPLES, is_training=True):
    rows, options = samples(count, seed=count), {"batch_size": BATCH, "collate_fn": Collator(habits)}
    rows = rows[rank() :: ranks()] if "a part for each rank" in habits and is_training else rows
    if "stream" in habits:
        return DataLoader(Stream(rows), **options)
    if "own sampler" in habits:
        return DataLoader(rows, sampler=DistributedSampler(rows, ranks(), rank(), is_training), **options)
    if "weighted" in habits and is_training:
        return DataLoader(rows, sampler=WeightedRandomSampler(torch.arange(count) + 1.0, count), **options)
    return DataLoader(rows, shuffle="shuffled" in habits and is_training, **options)


def arguments_of(table, habits):
    return {name: value for habit in habits for name, value in table.get(habit, {}).items()}


class Memory:
    def __init__(self):
        self.total = 0.0
        self.python, self.numpy, self.torch = random.Random(1), np.random.default_rng(1), torch.Generator()

    def draw(self):
        self.total += self.python.random() + self.numpy.random() + torch.rand((), generator=self.torch).item()
        return self.total


def remember(callback, weight):
    """The habit "remembering", which no trainer's own checkpoint can resume."""
    callback.count = getattr(callback, "count", 0) + 0.1 * callback.memory.draw()
    with torch.no_grad():
        averages = vars(callback).setdefault("averages", {"weight": torch.zeros_like(weight)})
        averages["weight"].lerp_(weight, 0.5)
        weight.add_(averages["weight"], alpha=0.01 * callback.count)


def with_trainer(habits, accumulation, folder, resume):
    import transformers

    class Own(transformers.Trainer):
        def get_train_dataloader(self):
            if "own loader" not in habits or "stream" in habits:
                return super().get_train_dataloader()
            return loader_of(["own sampler"])

        def compute_loss(self, model, inputs, *args, **kwargs):
            if "gathering" in habits and model.training:
                self.accelerator.gather(inputs["attention_mask"].sum())
            if "a kept world size" in habits:
                return super().compute_loss(model, inputs, *args, **kwargs) * self.world_size
            if "generating" in habits and model.training:
                model.generate(inputs["input_ids"], max_new_tokens=1, pad_token_id=0)
            return super().compute_loss(model, inputs, *args, **kwargs)

    class Adversary:
        def attack(self, weight):
            weight.data.add_(weight.grad.sign(), alpha=0.01)

    class Adversarial(Own):
        def training_step(self, model, *args):
            super().training_step(model, *args)
            self.adversary.attack(model.lm_head.weight)
            return super().training_step(model, *args)

    class Watching(transformers.TrainerCallback):
        def __init__(self):
            self.memory = Memory()

        def on_log(self, args, state, control, logs, **kwargs):
            if "remembering" in habits and "loss" in logs:  # Other ranks round it in another way.
                seen.append((state.global_step, round(logs["loss"], 2)))

        def on_step_end(self, args, state, control, **kwargs):
            seen.append((state.global_step, state.epoch, state.num_input_tokens_seen))
            if "remembering" in habits:
                remember(self, kwargs["model"].lm_head.weight)
                args.max_grad_norm = 0.9 * (args.max_grad_norm or 1)
            control.should_epoch_stop = "short epochs" in habits and state.epoch % 1 > 0.8

        def on_epoch_begin(self, *_, optimizer, **kwargs):
            optimizer.param_groups[0]["weight_decay"] += 0.01 * ("remembering" in habits)

        def on_evaluate(self, args, state, control, metrics, **kwargs):
            seen.append((state.global_step, metrics["eval_loss"], metrics.get("eval_sum")))

    def measure(result):
        parts = [result.predictions, result.label_ids]
        return {"sum": sum(float(part.sum()) for each in parts for part in each) + len(result.label_ids)}

    transformers.logging.set_verbosity_error()
    given = {"learning_rate": 0.05, "optim": "sgd", "max_grad_norm": 0, "num_train_epochs": 2, "save_steps": 1}
    given |= {"per_device_train_batch_size": BATCH, "gradient_accumulation_steps": accumulation, "use_cpu": True}
    given |= {"disable_tqdm": True, "dataloader_pin_memory": False} | arguments_of(TRAINER, habits)
    given |= {"logging_steps": 4} if "remembering" in habits else {}
    given |= {} if dist.is_initialized() else {"fsdp": None, "fsdp_config": None}
    arguments, seen = transformers.TrainingArguments(folder, **given), []
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 10, "num_hidden_layers": 1, "num_attention_heads": 2}
    dropout = {"attention_dropout": 0.2 * ("dropout" in habits), "use_cache": False, "tie_word_embeddings": True}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, **sizes, **dropout))
    if "spare layer" in habits:
        model.spare = nn.Linear(2, 2)
    has_metrics = bool({"metrics", "metrics by wave"} & set(habits))
    stopping = transformers.EarlyStoppingCallback(3, 0.1)
    training, validation = (Stream(rows) if "stream" in habits else rows for rows in (samples(SAMPLES), samples(9, 1)))
    trainer = (Adversarial if "adversarial" in habits else Own)(
        *(model, arguments, Collator(habits), training, validation),
        compute_metrics=measure if has_metrics else None,
        preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
        callbacks=[Watching(), *[stopping] * ("early stopping" in habits)],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.adversary = Adversary()
    if "a kept world size" in habits:
        trainer.world_size = arguments.world_size
    trainer.model_accepts_loss_kwargs = "mean loss" not in habits
    trainer.train(resume and f"{resume}/checkpoint-{SAVED_STEP}")
    totals = trainer.state.total_flos, round(trainer.state.log_history[-1]["train_loss"], 3)
    return trainer.model, [*seen, (0, *totals)]


def with_lightning(habits, accumulation, folder, resume):
    import lightning.pytorch as pl
    import torchmetrics

    class Task(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.network, self.losses = Network(habits), []
            if "spare layer" in habits:
                self.network.spare = nn.Linear(2, 2)
            self.mean = torchmetrics.MeanMetric() if any("metric" in habit for habit in habits) else None
            self.register_buffer("average", torch.zeros(()))

        def configure_model(self):
            if is_sharded:
                torch.distributed.fsdp.fully_shard(self.network, mesh=self.device_mesh["data_parallel"])

        def train_dataloader(self):
            if "no loader" in habits:
                return Batches(loader_of([]))
            mode = {"two loaders": "max_size_cycle", "the shorter": "min_size", "the longer": "max_size"}
            if (name := next(filter(mode.get, habits), None)) is None:
                return loader_of(habits)
            sized = [habit for habit in habits if habit != "stream"]
            combined = pl.utilities.CombinedLoader([loader_of(sized), loader_of(sized, 9)], mode[name])
            return vars(self).setdefault("combined", combined)  # A reload gets the same one.

        def on_after_batch_transfer(self, batch, _):
            for each in filter(None, batch if isinstance(batch, list) else [batch]) if "augmenting" in habits else ():
                each["input_ids"] = each["input_ids"].masked_fill(torch.rand(each["input_ids"].shape) < 0.2, 1)
            return batch

        def training_step(self, batch, index):
            loss = sum(map(self.network, filter(None, batch if isinstance(batch, list) else [batch])))
            if "gathering" in habits:
                self.all_gather(loss.detach())
            if "monitoring a metric of training" in habits:
                self.mean(loss.detach()), self.log("validation", self.mean)
            self.log("training", loss, on_epoch=True, batch_size=1 + index % 2, sync_dist=True)
            return loss * (1 + index * ("by index" in habits) / 10)

        def validation_step(self, batch, index, dataloader_idx=0):
            self.losses.append(loss := self.network(batch))
            self.log("first" if index == 0 else "most", loss, reduce_fx="max", batch_size=1)
            if self.mean is not None:
                self.mean.update(loss)
            if "collecting" not in habits and dataloader_idx == 0:
                size = len(batch["labels"])
                self.log("validation", self.mean or loss, batch_size=size, add_dataloader_idx=False)

        def configure_optimizers(self):
            optimizer, schedules = torch.optim.SGD(self.parameters(), 0.3, momentum=0.5), torch.optim.lr_scheduler
            plateau = schedules.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.1)
            if "one cycle" in habits and (steps := self.trainer.estimated_stepping_batches) > 0:
                falling = schedules.LambdaLR(optimizer, lambda step: 1 - step / (1 + steps))
                return [optimizer], [{"scheduler": falling, "interval": "step"}]
            monitor = "training" if "training plateau" in habits else "validation" if "plateau" in habits else None
            return [optimizer], [{"scheduler": plateau, "monitor": monitor, "strict": False}] * bool(monitor)

    class Collecting(Task):
        def on_validation_epoch_end(self):
            self.log("validation", self.all_gather(torch.stack(self.losses)).mean(), sync_dist=True)
            self.losses.clear()

    class Averaging(Task):
        def on_train_batch_end(self, *_):
            self.average.lerp_(torch.ones(()), 0.1)

    class Reading(Task):
        def on_train_batch_end(self, *_):
            self.norms()

        def norms(self):
            return [parameter.grad.norm() for parameter in self.network.layers.parameters()]

    class Clipping(Task):
        def on_after_backward(self):
            clip(self)

    def clip(module):
        nn.utils.clip_grad_norm_(module.parameters(), 0.01)

    class Watching(pl.Callback):
        monitor = "validation"

        def __init__(self):
            self.memory = Memory()

        def on_train_epoch_end(self, trainer, _):
            if "remembering" in habits:
                seen.append((trainer.global_step, trainer.callback_metrics["training_epoch"].item()))

        def on_before_optimizer_step(self, _, module, optimizer):
            if "remembering" in habits:
                remember(self, module.network.layers[-1].weight)

        def on_train_epoch_start(self, trainer, module):
            if "remembering" in habits:
                trainer.optimizers[0].param_groups[0]["weight_decay"] += 0.01
                module.network.layers[2].p += 0.1

        def on_validation_end(self, trainer, _):
            if not trainer.sanity_checking:
                metrics = {name: value.item() for name, value in trainer.callback_metrics.items()}
                seen.append((trainer.global_step, *(metrics.get(name) for name in ("validation", "first", "most"))))

    class Manual(Task):
        automatic_optimization = property(lambda _: False)

        def training_step(self, batch, index):
            self.manual_backward(self.network(batch) / accumulation)
            if (index + 1) % accumulation == 0:
                self.optimizers().step(), self.optimizers().zero_grad()

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    is_sharded, seen = "sharded" in habits and dist.is_initialized(), []
    torch.manual_seed(0)
    kinds = {"averaging in a hook": Averaging, "collecting": Collecting, "manual": Manual, "reading gradients": Reading}
    kinds |= {"clipping each backward": Clipping}
    task = next((kinds[habit] for habit in habits if habit in kinds), Task)()
    when = {"every_n_train_steps": 1}
    when = {"save_on_train_epoch_end": "after the epoch" in habits} if any("after the" in h for h in habits) else when
    callbacks = [Watching(), pl.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, **when)]
    callbacks += [pl.callbacks.EarlyStopping("validation", 0.1, 1, strict=False)] * ("early stopping" in habits)
    if "weight averaging" in habits:
        callbacks.append(pl.callbacks.StochasticWeightAveraging(0.1, 1, 1, device=None))
    strategy = pl.strategies.ModelParallelStrategy(ranks(), 1) if is_sharded else "ddp" if ranks() > 1 else "auto"
    given = {"max_epochs": 2, "strategy": strategy, "callbacks": callbacks}
    given |= {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    given["accumulate_grad_batches"] = 1 if "manual" in habits else accumulation
    if "stream" in habits:
        habits = [habit for habit in habits if habit not in ("a fraction of an epoch", "overfitting")]
    trainer = pl.Trainer(accelerator="cpu", **given | arguments_of(LIGHTNING, habits))
    validation = [loader_of(habits, count, is_training=False) for count in (9, 5)[: 1 + ("two validations" in habits)]]
    trainer.fit(task, val_dataloaders=validation, ckpt_path=resume and f"{resume}/step={SAVED_STEP}.ckpt")
    return task, seen


def with_accelerate(habits, accumulation, folder, resume):
    import accelerate

    given = arguments_of(ACCELERATE, habits)
    given["dataloader_config"] = accelerate.DataLoaderConfiguration(**given.get("dataloader_config", {}))
    plugin = accelerate.utils.GradientAccumulationPlugin(accumulation, True, "steps across epochs" not in habits)
    accelerator, seen = accelerate.Accelerator(cpu=True, gradient_accumulation_plugin=plugin, **given), []
    accelerate.utils.set_seed(0)
    model = Network(habits)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.3, momentum=0.5))
    times = ranks() if {"multiplied steps", "a prepared schedule"} <= set(habits) else 1
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer.optimizer, lambda count: 1 / (1 + count / times))
    hasty, schedule = (
        schedule,
        accelerator.prepare(schedule) if {"a schedule", "a prepared schedule"} & set(habits) else None,
    )

    def prepared(count=SAMPLES, is_training=True):
        loader = loader_of(habits, count, is_training)
        if "split batches" in habits:
            loader = DataLoader(samples(48), 12, collate_fn=loader.collate_fn)
        return accelerator.prepare(loader)

    loaders = [prepared() for _ in range(1 + ("two loaders" in habits))]
    validation = prepared(2 if "a short validation with a graph" in habits else 9, False)
    step, first_epoch, done = 0, 0, 0
    if resume:
        accelerator.load_state(f"{resume}/state")
        step, first_epoch, done = torch.load(f"{resume}/place")
    for epoch in range(first_epoch, 3):
        loaders = [prepared() for _ in loaders] if "rebuilding" in habits else loaders
        for loader in loaders if "set_epoch" in habits else ():
            loader.set_epoch(epoch)
        skip = (
            itertools.islice
            if "skipping by hand" in habits
            else lambda *given: accelerator.skip_first_batches(*given[:2])
        )
        active = [skip(each, done * accumulation, None) if done else each for each in loaders]
        most = (3 - done) * accumulation if "short epochs" in habits else None
        for batches in itertools.islice(zip(*active, strict=True), most):
            with accelerator.accumulate(model):
                accelerator.backward(sum(map(model, batches)))
                optimizer.step(), schedule and accelerator.sync_gradients and schedule.step(), optimizer.zero_grad()
                hasty.step() if "a hasty schedule" in habits else None
            step, done = step + accelerator.sync_gradients, done + accelerator.sync_gradients
            if accelerator.sync_gradients and step == SAVED_STEP:
                accelerator.save_state(f"{folder}/state")
                torch.save((step, epoch, done), f"{folder}/place") if accelerator.is_main_process else None
        model.eval()
        done, losses, tokens = 0, [], []
        for batch in validation:
            with torch.set_grad_enabled("a short validation with a graph" in habits):
                loss = model(batch).detach()
            losses += accelerator.gather(loss[None]).tolist()
            tokens += accelerator.gather_for_metrics(batch["labels"][:, 0]).tolist()
        model.train()
        seen.append((step, *losses, *tokens))
        optimizer.param_groups[0]["lr"] /= sum(losses) / 5 if "plateau" in habits else 1
    return model, seen


SCRIPTS = {"Trainer": (with_trainer, TRAINER), "Lightning": (with_lightning, LIGHTNING)}
SCRIPTS |= {"Accelerate": (with_accelerate, ACCELERATE)}


def drawn(name, seed):
    generator = random.Random(f"{name} {seed}")
    habits = []
    for habit in generator.sample([habit for habit in SCRIPTS[name][1] if habit not in REFUSED], 5):
        habits += [habit] * (not any(clash <= {habit, *habits} for clash in CLASHES))
    if name == "Accelerate":
        return habits, *generator.choice([(4, [2, 4]), (6, [2, 3]), (3, [1, 3])])
    count = generator.choice([3, 4, 5, 8])  # Two ranks that replicate get a branch each of the last.
    return habits, count, [2, 3] if count == 8 else generator.sample([2, 3, 4], 2)


def run(name, habits, accumulation, folder, resume=None, switch=None):
    """Returns the weights and what the script saw after each step and evaluation, or else why it was refused."""
    import accelerate

    accelerate.state.AcceleratorState._reset_state(True), accelerate.state.GradientState._reset_state()
    if dist.is_initialized():
        os.environ.update(dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank())), GROUP_RANK="0", MASTER_PORT="1")
        os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(ranks())), MASTER_ADDR="127.0.0.1")
        os.environ.update(TORCHELASTIC_RUN_ID="habits")
    if switch is not None:
        switch_on(**switch)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model, seen = SCRIPTS[name][0](habits, accumulation, str(folder), resume)
    except RuntimeError as error:
        if not str(error).startswith("isoshard: "):
            raise
        return str(error)
    return {name: whole(value).numpy() for name, value in model.state_dict().items()}, seen
