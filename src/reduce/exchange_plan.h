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

class ExchangePlan {
 public:
  ExchangePlan(const ParameterGroup& group, ByRank<ReadyGradients> ready, const Network& network);

  const ByRank<ReadyGradients>& ready() const { return ready_; }
  const TreePlace& place() const { return ready_.front().place; }
  const Route& route() const { return route_; }
  // The group's, unless its replicas have added up their own gradients, which leaves no place for one.
  bool follows_tree() const { return follows_tree_; }
  const ReductionTree& tree() const { return tree_; }
  bool has_replica_sums() const { return has_replica_sums_; }
  bool creates_graph() const { return creates_graph_; }

  // By parameter, and `kUnused` where no rank has a term: the dtype of `.grad`, and that in which terms add up.
  const std::vector<at::ScalarType>& grad_dtypes() const { return grad_dtypes_; }
  const std::vector<at::ScalarType>& sum_dtypes() const { return sum_dtypes_; }
  int count_senders(std::size_t parameter) const;

  // One of them is set, by the route.
  const std::shared_ptr<const DirectPlan>& direct() const { return direct_; }
  const std::shared_ptr<const StagedPlan>& staged() const { return staged_; }

  // Gives the terms of the ranks from `first_rank` on their places in the step. That rank's begins at `first`.
  std::vector<Terms> placed(Pieces terms, int first_rank, std::int64_t first) const;

 private:
  ByRank<ReadyGradients> ready_;
  bool has_replica_sums_;
  bool follows_tree_;
  ReductionTree tree_;
  Route route_;
  bool creates_graph_ = false;
  std::vector<at::ScalarType> grad_dtypes_;
  std::vector<at::ScalarType> sum_dtypes_;
  std::shared_ptr<const DirectPlan> direct_;
  std::shared_ptr<const StagedPlan> staged_;
};

}  // namespace isoshard
