// How a unit is stored and behaves, and what it reports.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Device.h>

#include <cstdint>
#include <optional>

#include "isoshard/reduction_tree.h"

namespace isoshard {

enum class Strategy : std::uint8_t {
  Shard,      // Each rank stores its rows of each parameter.
  Replicate,  // Each rank stores everything, and a forward needs no other rank.
};

struct Placement {
  // HSDP: the ranks form this many runs of neighbours, each of which shards a copy of its own.
  int replicas = 1;
  // Where the unit computes, if its shards are offloaded to another device.
  std::optional<c10::Device> compute_device;
};

// What may change between steps. All ranks must choose alike.
struct Behaviour {
  bool reshard_after_forward = true;
  bool reshard_after_backward = true;
  // If not zero, each run of this many neighbours keeps a copy between them from the forward, and gathers from that
  // for the backward. It must divide the number of shards. It saves nothing in shared memory, and is not done there.
  int shards_after_forward = 0;
  // Off for a unit whose backward does not read its parameters.
  bool gather_in_backward = true;

  // Off, gradients add up on each rank until a backward with it on, or until `.grad` is cleared. A replicated unit
  // shows them in `.grad`. That opts out of the fixed order.
  bool sync_gradients = true;

  // Off, each replica adds up its own until a backward with it on. That opts out too.
  bool sync_replicas = true;
  // Unset, it is the number of ranks, which gives the mean. 1 gives the sum.
  std::optional<double> divide_factor;

  // Whether embedding lookups sum their gradients in fp32, or in the table's compute dtype.
  bool widen_lookups = true;

  // Every gather puts the parameters at the same addresses, as a CUDA graph needs. Their memory is then never free.
  bool keep_gathered_memory = false;

  // Each of this rank's terms is fingerprinted, widened and divided as it enters the sum: see
  // `Unit::take_term_fingerprints`. Ranks may differ in this too.
  bool fingerprints_terms = false;
};

// Fingerprints of the terms that one backward gave one parameter group.
struct TermFingerprints {
  at::Tensor by_parameter;                  // As from `additive_fingerprints`. An absent term has 0.
  std::optional<std::int64_t> micro_batch;  // As from `Unit::micro_batch`.
};

struct UnitStats {
  std::int64_t gathers = 0;
  std::int64_t exchanges = 0;
  std::int64_t gathered_bytes = 0;  // Held now.
  std::int64_t whole_bytes = 0;     // What a gather brings.
  // Its share of the engine's `Traffic`.
  std::int64_t gather_bytes = 0;
  std::int64_t exchange_bytes = 0;
  double seconds_waiting_for_gathers = 0;
  double seconds_waiting_for_exchanges = 0;
};

}  // namespace isoshard
