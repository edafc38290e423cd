// Looks for the traces of a lost or misplaced shard: stretches of rows, cut as `torch.chunk` cuts them.
#pragma once

#include <optional>
#include <vector>

#include "isoshard/rows.h"
#include "parity/statistics.h"

namespace isoshard::parity {

struct Shard {
  int owner;
  int ranks;
  Rows rows;
};

// The rank counts to try: those that are known, or else the usual ones.
std::vector<int> likely_rank_counts(int first_ranks, int second_ranks);

struct LostShard {
  Shard shard;
  double norm_elsewhere;  // What the other tensor has in those rows.
  std::int64_t nonzeros_elsewhere;
};

// A shard that lies within one tensor's `zeros`, and that is not zero in `other`.
std::optional<LostShard> find_lost_shard(Span zeros, const at::Tensor& other, std::int64_t rows,
                                         const std::vector<int>& rank_counts);

struct MovedShard {
  Shard shard;
  std::int64_t from_row;
  double error_there;
};

// A shard of `moved` that is much closer to other rows of `fixed` than to its own. It looks around element `near`.
std::optional<MovedShard> find_moved_shard(const at::Tensor& moved, const at::Tensor& fixed, std::int64_t rows,
                                           std::int64_t near, double largest, const std::vector<int>& rank_counts);

// The rank count on which a tensor of the `whole` shape has a shard of the shape `part`.
std::optional<int> ranks_that_cut(at::IntArrayRef whole, at::IntArrayRef part, const std::vector<int>& rank_counts);

}  // namespace isoshard::parity
