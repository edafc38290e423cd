"""The errors that `--allow` can lift. Each is for something that one run cannot tell to be exact."""

ALLOWANCES = {
    "draws": "random numbers that the script draws outside the forward",
    "step-draws": "random numbers that it draws between steps, alike on all ranks",
    "rank-seeds": "random numbers that differ between ranks, outside a micro-batch",
    "same-data": "the same inputs on all ranks",
    "loader": "a DataLoader that isoshard does not deal",
    "uneven-epoch": "an epoch whose batches the ranks do not divide",
    "second-forward": "a forward that may or may not begin a micro-batch",
    "collectives": "a collective of the script's own inside a micro-batch",
    "gradients": "gradients that the script changes between two backwards of a step",
    "mean": "a mean over ranks that may round",
    "schedule": "a scheduler that steps for each rank or each micro-batch",
    "accumulation": "a loop on Accelerate whose accumulation is overridden",
    "generation": "a trainer that generates inside a micro-batch",
    "batch-hooks": "a Lightning hook that changes the module after each of a rank's batches",
    "monitor": "a monitored value of training that Lightning's ranks compute apart",
    "buffers": "buffers that differ between ranks",
    "unwrapped": "an optimizer of tensors that are in no unit",
}
