// Brings each rank the terms of its piece in two hops, however many ranks and replicas there are.
//
//   two cells of three:   0 1 2     1. Within a cell, rank 1 gets everyone's terms of the pieces of ranks 1 and 4.
//                         3 4 5        It adds up what the tree lets it.
//                                   2. It sends rank 4 what is left of that one's piece.
//
// A cell is the run of neighbours that exchange first. It is a host if there are several, so a branch that lies within
// one crosses as a single sum.
#pragma once

#include <cstdint>
#include <vector>

#include "comm/by_rank.h"
#include "comm/communicator.h"
#include "layout/cut.h"
#include "reduce/direct.h"
#include "reduce/ready_gradients.h"
#include "step/terms.h"

namespace isoshard {

// What each cell sends in the second hop, with k counted from the start of the tree's period.
std::vector<Branch> branches_of_cell(const ReductionTree& tree, const TreePlace& place, int cell_number, int cell);

// The tables of one exchange, for one rank.
class StagedPlan {
 public:
  // `sum_dtypes` is by parameter.
  StagedPlan(const Cut& cut, const ByRank<ReadyGradients>& ready, const ReductionTree& tree,
             const std::vector<at::ScalarType>& sum_dtypes, int rank, int cell);

  const Splits& within_cell() const { return *within_cell_; }
  // Null if there is one cell, or if the cells' branches go on.
  const Splits* between_cells() const { return between_cells_.get(); }

  // Collective. The first hop. `terms` are not read after the call.
  Work send_within_cell(const std::vector<at::Tensor>& terms, c10::Device device, Communicator& cell) const;
  Pieces terms_within_cell(const Arrival& arrival) const;

  // Collective. The second hop, of sums that `fold_branches` has left. In the step, the period begins at `origin`.
  // `earlier` is empty, or what this rank's replica has added up by itself, which goes before them.
  Work send_between_cells(const std::vector<at::Tensor>& earlier, const std::vector<Terms>& sums, std::int64_t origin,
                          c10::Device device, Communicator& cells) const;
  std::vector<Terms> sums_between_cells(const Arrival& arrival, std::int64_t origin) const;

 private:
  using Dtypes = std::vector<at::ScalarType>;

  // Consecutive terms that lie alike in what arrives.
  struct Run {
    int first;
    int count;
    Dtypes dtypes;
    std::vector<ByteRange> pieces;
    Branch branches;  // From the first's start to the last's end.
  };

  // Where a term of the second hop lies.
  struct Spot {
    int cell;
    std::int64_t offset;
  };

  void plan_within_cell(const Cut& cut, const ByRank<ReadyGradients>& ready);
  std::vector<std::int64_t> plan_arrivals(const Cut& cut, const ByRank<ReadyGradients>& ready,
                                          const ReductionTree& tree, const Dtypes& sum_dtypes);
  std::vector<std::int64_t> plan_sends(const Cut& cut);

  int rank_;
  int cell_;
  int cells_;

  SplitsRef within_cell_;
  std::vector<Segment> term_segments_;
  std::vector<Run> from_members_;

  SplitsRef between_cells_;
  std::vector<Branch> own_branches_;
  std::vector<Dtypes> own_dtypes_;
  std::vector<Segment> sum_segments_;  // Their "parameters" count through the branches.
  std::vector<Run> from_cells_;
  std::vector<Spot> spots_;
};

}  // namespace isoshard
