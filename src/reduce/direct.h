// The direct exchange: in one hop, brings each owner the terms that it must fold.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "comm/by_rank.h"
#include "comm/network.h"
#include "device/fold.h"
#include "layout/layout.h"
#include "reduce/ready_gradients.h"
#include "unit/parameter_group.h"

namespace isoshard {

// The exchange can send only those rows of a table's gradient that a micro-batch touched. The owner puts the zeros
// back, so the fold sees the same bits. Each owner's piece has room for the same number of records: a row's place in
// that owner's shard, or -1, then the row.
//
// Returns how many records each piece gets, or zero if the whole gradient should travel. It goes by the number of
// lookups, and not by which rows they touched, so that it is known before the backward and is the same from step to
// step.
std::int64_t row_capacity_for(const at::Tensor& gradient, std::int64_t lookups, int owners);

// By parameter, the flat pieces that this rank must fold, in rank order.
using Pieces = std::vector<std::vector<TermRun>>;

struct ArrivingPieces {
  Work work;
  std::function<Pieces(const Arrival&)> find;
};

// The tables of one exchange, for one rank.
class DirectPlan {
 public:
  DirectPlan(const ParameterGroup& group, const ByRank<ReadyGradients>& ready);

  // Collective. Every rank of this replica sends its slices as they are. On an accelerator, `terms` are not read after
  // the call.
  friend ArrivingPieces send_terms(std::shared_ptr<const DirectPlan> plan, const std::vector<at::Tensor>& terms,
                                   Communicator& shards);

 private:
  // Consecutive senders whose parcels hold one parameter's piece at the same place.
  struct Source {
    int first;
    int count;
    ByteRange piece;
    at::ScalarType dtype;
    std::optional<Extent> dense;  // Of the piece, if only its touched rows travel.
  };

  // On the CPU, a rank folds its pieces where they lie. On an accelerator they are copied into a parcel, so that the
  // whole gradients can go.
  struct OwnPieces {
    std::vector<at::Tensor> whole;
    Arrival parcel;
  };

  OwnPieces keep_own_pieces(const std::vector<at::Tensor>& terms) const;
  void add_sources(const ParameterGroup& group, const Layout& layout, const ReadyGradients& theirs, int first, int end);
  void write_parcels(const std::vector<at::Tensor>& terms, const at::Tensor& parcels) const;
  Pieces find_terms(const Arrival& arrival, const OwnPieces& own) const;

  std::vector<PackedTable> packed_;
  int owner_;
  c10::Device device_;
  Layout own_layout_;
  SplitsRef splits_;
  std::vector<std::vector<Source>> sources_;
};

// Collective. The back end adds over this replica in an order of its own. The result is one piece for each parameter
// that any rank used, in the widest dtype, which `find` also takes after a further sum over the replicas.
ArrivingPieces sum_natively(const ParameterGroup& group, const std::vector<at::ScalarType>& grad_dtypes,
                            const std::vector<at::Tensor>& terms, Communicator& shards);

}  // namespace isoshard
