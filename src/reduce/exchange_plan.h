// All that follows from what the ranks have ready. A step that repeats uses the same plan again.
#pragma once

#include <memory>
#include <vector>

#include "comm/network.h"
#include "reduce/direct.h"
#include "reduce/route.h"
#include "reduce/staged.h"

namespace isoshard {

// Whether the group's gradients may take the direct exchange, which alone can send just a table's touched rows.
bool can_send_touched_rows(const ParameterGroup& group, const Network& network);

// Whether what HSDP's replicas have added up by themselves is due, and there are too many of them to relay it.
bool stages_replica_sums(const ParameterGroup& group);

// Collective. NCCL connects ranks in their first all-to-all, with memory that it takes outside torch's allocator. In a
// backward, that allocator may hold all there is.
void connect_route(const ParameterGroup& group, Network& network);

struct ExchangePlan {
  ExchangePlan(const ParameterGroup& group, ByRank<ReadyGradients> by_rank, const Network& network);

  const TreePlace& place() const { return ready.front().place; }
  int count_senders(std::size_t parameter) const;

  // Gives the terms of the ranks from `first_rank` on their places in the step. That rank's begins at `first`.
  std::vector<Terms> placed(Pieces terms, int first_rank, std::int64_t first) const;

  ByRank<ReadyGradients> ready;
  bool has_replica_sums;
  // The tree is the group's, unless its replicas have added up their own gradients, which leaves no place for one.
  bool follows_tree;
  ReductionTree tree;
  Route route;
  bool creates_graph = false;

  // By parameter, and `kUnused` where no rank has a term: the dtype of `.grad`, and that in which terms add up.
  std::vector<at::ScalarType> grad_dtypes;
  std::vector<at::ScalarType> sum_dtypes;

  // The route decides which of these is set.
  std::shared_ptr<const DirectPlan> direct;
  std::shared_ptr<const StagedPlan> staged;
};

}  // namespace isoshard
