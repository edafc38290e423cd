// What each strategy would hold and send, from the routes and layouts that the engine itself uses. Nothing here
// communicates.
#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <string>
#include <vector>

#include "isoshard/reduction_tree.h"

namespace isoshard {

inline constexpr int kMostPlannedRanks = 16384;
inline constexpr std::int64_t kMostPlannedMicroBatches = 1 << 20;

struct PlannedParameter {
  std::vector<std::int64_t> shape;
  c10::ScalarType stored_dtype;
  c10::ScalarType compute_dtype;
  bool is_table = false;       // Its gradient is fp32.
  bool is_cut_evenly = false;  // Along `even_cut_dimension`, and not by rows.

  bool operator==(const PlannedParameter&) const = default;
};

// The last unit is the root, which stays gathered.
using PlannedModel = std::vector<std::vector<PlannedParameter>>;

struct PlannedJob {
  int ranks = 1;
  int ranks_per_host = 1;
  int shards = 1;  // Under HSDP.
  ReductionTree tree;
  std::int64_t micro_batches = 1;  // In a step, over all ranks. They are given out by a `Deal`.
  bool is_on_gpus = false;         // Over NCCL.
  // In reproducible mode, a branch goes only to ranks that hold the whole model between them, and a step's last
  // exchange leaves no sum hidden.
  bool is_reproducible = false;
};

// In bytes. Memory is for rank 0, whose shards are the largest. Activations are not counted.
struct Plan {
  std::string strategy;
  std::int64_t stored = 0;    // Parameters, their gradients and AdamW's state.
  std::int64_t gathered = 0;  // At the most.
  // That rank 0 sends for one micro-batch, as `Traffic` counts them. Over a network a table may send fewer.
  std::int64_t gather_bytes = 0;
  std::int64_t exchange_bytes = 0;

  std::int64_t buffers = 0;      // For the gathers and exchanges that run at once, with a unit's whole gradients.
  std::int64_t hidden_sums = 0;  // Of branches of the tree.
  std::int64_t connections = 0;  // An estimate of what NCCL takes for all-to-alls, outside torch's allocator.
  // That a host sends in a step, on average: from one of its ranks to another, and to other hosts.
  std::int64_t within_host = 0;
  std::int64_t between_hosts = 0;
  // The same for rings that gather as often and sum in fp32, with replicas summed once a step.
  std::int64_t ring_between_hosts = 0;
  int hops = 0;  // Transfers, one after another, from a unit's gradients to `.grad`.

  std::int64_t total() const { return stored + gathered + buffers + hidden_sums + connections; }
};

// HSDP is planned if `shards` divides the ranks into replicas.
std::vector<Plan> plan(const PlannedModel& units, const PlannedJob& job);

struct Recommendation {
  PlannedJob job;  // Its `shards` is all the ranks for full sharding.
  Plan plan;
  bool fits = false;  // In three quarters of the device's memory, which leaves the rest for activations.
};

// Of the meshes and trees that fit, the one that sends the least between hosts. If none does, the smallest.
Recommendation recommend(const PlannedModel& units, const PlannedJob& job, std::int64_t device_bytes);

// What is wrong with the job's layout, as sentences.
std::vector<std::string> warnings_about(const PlannedModel& units, const PlannedJob& job);

}  // namespace isoshard
