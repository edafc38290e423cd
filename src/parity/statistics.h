// What can be measured of two tensors, in fp64, a block at a time. Nothing here judges.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "isoshard/comparison.h"
#include "isoshard/rows.h"

namespace isoshard::parity {

// Elements in row-major order.
struct Span {
  std::int64_t first = 0;
  std::int64_t count = 0;
};

// Flat, on the CPU, and real: a complex number is two elements.
at::Tensor flattened(const at::Tensor& tensor);

// The value below which that share of them lies. Zero if there are none.
double quantile(std::vector<double> values, double share);

// One tensor alone.
struct Survey {
  double largest = 0;  // Of the finite magnitudes.
  std::int64_t nans = 0;
  std::int64_t infinities = 0;
  std::int64_t nonzeros = 0;
  Span longest_zeros;
};

Survey survey(const at::Tensor& flat);

// Over the places where both are finite.
struct Distance {
  std::array<double, 2> norms{};
  double difference = 0;  // Its norm.
  double cosine = 0;
  double largest_difference = 0;
  std::int64_t largest_at = 0;
  std::array<double, 2> values_there{};
  std::int64_t unequal = 0;  // Over all places. Two NaNs are equal.
  std::int64_t unlike_zeros = 0;

  double relative_error() const { return difference == 0 ? 0 : difference / norms[0]; }
  // The factor that gives the first the second's norm and direction, and the relative error that it leaves.
  double factor() const;
  double error_after_factor() const;
};

// `largest` bounds the magnitudes, so that squares neither overflow nor vanish.
Distance distance(const at::Tensor& first, const at::Tensor& second, double largest);

// The factor that takes the first tensor's row closest to the second's, and the sine of the angle between them.
struct RowFit {
  double factor;
  double error_left;
};

struct RowPattern {
  std::array<std::int64_t, 2> alone{};  // Rows that only one tensor has any values in, and their part of its norm.
  std::array<double, 2> share_alone{};
  std::vector<RowFit> fits;  // A sample of the rows that both have values in.
  std::vector<RowError> profile;
  double heaviest_error = 0;  // Of the few rows with the largest gradient.
  double median_error = 0;    // Of the rows that have any.
};

RowPattern row_pattern(const at::Tensor& first, const at::Tensor& second, std::int64_t rows, double largest);

// Whether most values have so few significant bits that they must be short sums of 16-bit numbers, divided by
// `ranks`. Unset if there are too few to tell.
std::optional<bool> has_short_values(const at::Tensor& flat, int ranks);

// What follows looks for the traces of a lost or misplaced shard: stretches of rows, cut as `torch.chunk` cuts them.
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
