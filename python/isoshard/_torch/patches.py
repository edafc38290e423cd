"""Every function of another library that isoshard replaces. `isoshard doctor` prints this table."""

from typing import NamedTuple

# The releases that the patches have been tested on.
TESTED = {
    "torch": "2.10, 2.11, 2.16",
    "accelerate": "1.16.0",
    "transformers": "5.27.1",
    "lightning": "2.6.6",
    "torchtitan": "0.4.0",
}


class Patch(NamedTuple):
    when: str  # What installs it.
    library: str
    targets: str  # Names, after the class or the module that has each. "<fill>" is normal, uniform and their like.
    reason: str


def _patches(when: str, library: str, reasons: dict[str, str]) -> list[Patch]:
    return [Patch(when, library, targets, reason) for targets, reason in reasons.items()]


_ON_IMPORT = {
    "Module.to_empty": "Finds tensors that nothing has filled",
    "distributed_c10d._update_default_pg": "Clears DTensor's caches, and names each attempt of a job",
}
_ON_WRAPPING = {
    "Module.zero_grad Optimizer.zero_grad": "Clears gradients that .grad does not show",
    "Parameter.__hash__ Parameter.__eq__ DTensor.__hash__ DTensor.__eq__": "Makes a parameter and its copies one key",
    "Tensor.__dlpack__ _to_dlpack": "Keeps an exported copy's memory alive",
    "OptimizedModule._initialize": "Gathers a module that was wrapped after it was compiled",
    "autograd._engine_run_backward graph._engine_run_backward": (
        "Puts stored parameters into `inputs`, and runs a unit's backward on the calling thread"
    ),
    "PipelineScheduleSingle.step PipelineScheduleMulti.step _PipelineStageBase.backward_maybe_with_nosync "
    "PipelineScheduleSingle._initialize_stage PipelineScheduleMulti._initialize_stages": (
        "Learns which modules are stages, and keeps them gathered for a split backward"
    ),
}
_ON_SHARDING = {
    "DTensor.data Parameter.data Parameter.detach Parameter.set_": "Lets a script swap .data, and counts such writes",
    "Module._apply utils.swap_tensors": "Lets Module.to reach the shards, and keeps their hooks",
    "aten._foreach_* aten._fused_*": "Counts writes to shards, and runs fused Adam straight on a shard's rows",
    "aten._local_scalar_dense": "Gives item() the whole of a sum over shards",
    "aten.<fill>_ aten.rand*_like aten.bernoulli aten.normal aten.poisson aten.eye": (
        "Makes a random fill draw the whole parameter, so that no rows repeat"
    ),
    "Tensor.<fill>_ orthogonal_": "From to_empty to the first forward, finds local shards with the same draws",
    "OpDispatcher._dispatch_get_local_results_slow_path DTensor.full_tensor": "Lets a view write to the shards",
    "OpDispatcher._propagate_op_sharding*": "Adds the fix to DTensor's errors, as do kernels on mm, add and the like",
    "DTensor.grad DTensor.zero_": "Once synchronisation is off, notices changes that would miss the kept gradients",
    "fully_shard.state": "Gives trainers a view of isoshard's units",
}
_FOR_A_LEDGER = {
    "*clip_grads_with_norm_ clip_grad_value_": "Fingerprints the gradients before clipping",
    "distributed.destroy_process_group": "Writes the last step",
}
_FOR_REPLACING = {
    "*.fully_shard *.replicate *.register_fsdp_forward_method *.share_comm_ctx": "Puts isoshard in the place of FSDP2",
    "distributed_c10d.rendezvous": "Keeps a restarted job from dialling the ranks that died",
}
_UNDER_THE_SWITCH = {
    "FullyShardedDataParallel.__init__": "Refuses FSDP1",
    "DistributedDataParallel.__init__ DistributedDataParallel._ddp_init_helper DistributedDataParallel.forward "
    "DistributedDataParallel._register_accum_grad_hook DistributedDataParallel.require_backward_grad_sync": (
        "Replicates the module in place of DDP's reducer"
    ),
    "DistributedDataParallel.*register*_comm_hook DistributedDataParallel.join_hook Join.__exit__": (
        "Refuses hooks and uneven inputs"
    ),
    "manual_seed seed fork_rng": "Takes the run's seed from the script, also from NumPy's and Python's seed",
    "CudnnModule.benchmark": "Keeps cuDNN from choosing its algorithms by timing them",
    "GradScaler.scale GradScaler.*state_dict": "Gives an fp16 backward the values that it has on one rank",
    "GradScaler.step": "Ends a step whose update is skipped",
    "LRScheduler.step": "Finds a schedule that counts a rank's micro-batches",
    "Module.train": "Tells an evaluation from training",
    "ProcessGroup.allreduce ProcessGroup.*gather*": "Finds a loss that uses other ranks' micro-batches",
    "autograd.backward": "Tells where micro-batches end, and divides a backward that goes round the trainer",
    "_BaseDataLoaderIter.* _MapDatasetFetcher.fetch DistributedSampler.set_epoch": "Seeds each batch, and deals it",
    "Optimizer.state_dict Optimizer.load_state_dict": "Keeps the run's seed and step in checkpoints",
    "default_planner.create_default_local_load_plan state_dict._load_optim_state_dict": (
        "Loads an optimizer in which some parameters never had a gradient"
    ),
    "clip_grad_norm_ _get_total_norm Muon.step adam._fused_adam sgd._fused_sgd adagrad._fused_adagrad "
    "aten.sum aten.mean aten.var aten.std aten.*norm aten.dot aten.mv aten.*mm": (
        "Gives bits that do not depend on where shards are cut"
    ),
    "eye_ dirac_ sparse_ trunc_normal_ aten.select aten.slice aten.split* aten.unbind": (
        "Initialises a shard as one process would the whole, also for isoshard.initialize"
    ),
    "convert_frame._compile convert_frame.exceeds_recompile_limit builder._automatic_dynamic set_stance.__init__": (
        "Compiles each input shape for itself"
    ),
    "_PipelineStageBase.__init__ _PipelineStageBase.*_one_chunk": "Seeds each micro-batch, and orders the sum",
}
_OF_ACCELERATE = {
    "Accelerator.prepare Accelerator.backward": "Sizes the step, and divides the loss once, by its total",
    "Accelerator.prepare_model": "Replicates in place of DDP",
    "Accelerator.prepare_data_loader accelerator.prepare_data_loader DataLoader*.__iter__": "Deals the batches",
    "operations._gpu_gather* Accelerator.gather_for_metrics Accelerator.reduce": "Gathers what one process would",
    "Accelerator.prepare_scheduler Accelerator.load_state": "Follows schedules and resumes",
}
_OF_TRANSFORMERS = {
    "Trainer.create_accelerator_and_postprocess Trainer._inner_training_loop": (
        "Sizes the step, and has the trainer's own methods deal, mark and count micro-batches as one rank would"
    ),
    "Trainer.train": "Resumes from a snapshot",
    "Trainer.evaluation_loop": "Evaluates each batch as one rank would",
    "Trainer._issue_warnings_after_load": "Refuses a resume that leaves trained weights out",
    "GenerationMixin.generate": "Notices generation inside a micro-batch",
}
_OF_LIGHTNING = {
    "DDPStrategy.configure_ddp SingleDeviceStrategy.setup_optimizers": "Replicates in place of DDP",
    "Trainer.__init__": "Takes the numbers of devices and hosts from torchrun, unless the script gives them",
    "Trainer._run Trainer.estimated_stepping_batches _FitLoop.run": "Sizes the step",
    "_DataConnector._prepare_dataloader _FitLoop.setup_data _TrainingEpochLoop.on_run_start": "Deals the batches",
    "_TrainingEpochLoop.advance _EvaluationLoop.run _EvaluationLoop._evaluation_step": (
        "Runs a wave of batches, and counts them as one rank would"
    ),
    "_ResultCollection.log _ResultCollection.update_metrics": "Logs what one rank would",
    "_CheckpointConnector.dump_checkpoint _CheckpointConnector.restore_loops": "Keeps the place in the data",
}
_SKIPS = "Skips saves"
_FOR_A_CHECK = {
    "torch": {
        "init_process_group": "Lets the ranks meet in a file",
        "torch.multinomial": "Notices generation",
        "LambdaLR.get_lr": "Compares later rates",
    },
    "accelerate": {"Accelerator.save Accelerator.save_model Accelerator.save_state": _SKIPS},
    "transformers": {"Trainer._save_checkpoint Trainer.save_model Trainer.push_to_hub": _SKIPS},
    "lightning": {"Trainer.save_checkpoint Fabric.save ModelCheckpoint._*_checkpoint": _SKIPS},
}

PATCHES = [
    *_patches("import isoshard", "torch", _ON_IMPORT),
    *_patches("fully_shard or replicate", "torch", _ON_WRAPPING),
    *_patches("fully_shard", "torch", _ON_SHARDING),
    *_patches("Ledger", "torch", _FOR_A_LEDGER),
    *_patches("isoshard run", "torch", _FOR_REPLACING),
    Patch("isoshard run", "accelerate", "AcceleratorState.__init__", "Allows FSDP on CPU ranks and in one process"),
    *_patches("reproducible mode", "torch", _UNDER_THE_SWITCH),
    *_patches("reproducible mode", "accelerate", _OF_ACCELERATE),
    *_patches("reproducible mode", "transformers", _OF_TRANSFORMERS),
    *_patches("reproducible mode", "lightning", _OF_LIGHTNING),
    Patch("reproducible mode", "torchtitan", "Trainer.__init__ Trainer.train", "Deals one rank's stream, and marks it"),
    *(patch for library, reasons in _FOR_A_CHECK.items() for patch in _patches("isoshard check", library, reasons)),
]
