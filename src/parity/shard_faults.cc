#include "parity/shard_faults.h"

#include <algorithm>
#include <set>

namespace isoshard::parity {
namespace {

// A match must remove this much of the error. Unrelated values leave all of it.
constexpr double kMatch = 0.5;
// Enough elements that they do not match by chance, and few enough to try every shard.
constexpr std::int64_t kWindow = 64;
constexpr std::int64_t kFewestMatched = 4;

int owner_of(std::int64_t row, std::int64_t rows, int ranks) {
  return static_cast<int>(row / owned_rows(rows, 0, ranks).count);
}

}  // namespace

std::vector<int> likely_rank_counts(int first_ranks, int second_ranks) {
  const bool are_known = std::min(first_ranks, second_ranks) > 0 && std::max(first_ranks, second_ranks) > 1;
  std::vector<int> counts;
  for (const int ranks : {first_ranks, second_ranks, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 64}) {
    // Under HSDP, shards are cut for a divisor of the rank count.
    if (are_known && ranks > 0 && first_ranks % ranks != 0 && second_ranks % ranks != 0) continue;
    // One rank has no shards, but may have loaded some.
    if (first_ranks == 1 && second_ranks == 1 && ranks > 8) continue;
    if (ranks > 1 && std::ranges::find(counts, ranks) == counts.end()) counts.push_back(ranks);
  }
  return counts;
}

std::optional<LostShard> find_lost_shard(Span zeros, const at::Tensor& other, std::int64_t rows,
                                         const std::vector<int>& rank_counts) {
  const std::int64_t width = other.numel() / rows;
  const std::int64_t first_row = (zeros.first + width - 1) / width;
  const std::int64_t end_row = (zeros.first + zeros.count) / width;
  if (first_row >= end_row || survey(other.narrow(0, zeros.first, zeros.count)).nonzeros == 0) return {};
  for (const int ranks : rank_counts) {
    for (int owner = owner_of(first_row, rows, ranks); owner <= owner_of(end_row - 1, rows, ranks); ++owner) {
      const Rows shard = owned_rows(rows, owner, ranks);
      if (shard.first < first_row || shard.first + shard.count > end_row) continue;
      const at::Tensor there = other.narrow(0, shard.first * width, shard.count * width);
      if (const Survey found = survey(there); found.nonzeros > 0) {
        return LostShard{{owner, ranks, shard}, distance(there, there, found.largest).norms[0], found.nonzeros};
      }
    }
  }
  return {};
}

std::optional<MovedShard> find_moved_shard(const at::Tensor& moved, const at::Tensor& fixed, std::int64_t rows,
                                           std::int64_t near, double largest, const std::vector<int>& rank_counts) {
  const std::int64_t width = moved.numel() / rows;
  double error = 0;
  const auto matches = [&](std::int64_t first, std::int64_t end, std::int64_t shift) {
    first = std::max(first, -shift);
    end = std::min(end, fixed.numel() - shift);
    if (end - first < kFewestMatched) return false;
    const at::Tensor values = moved.slice(0, first, end);
    const Distance shifted = distance(values, fixed.slice(0, first + shift, end + shift), largest);
    error = shifted.difference / shifted.norms[0];
    return error < kMatch &&
           shifted.difference < kMatch * distance(values, fixed.slice(0, first, end), largest).difference;
  };
  for (const int ranks : rank_counts) {
    const int owner = owner_of(near / width, rows, ranks);
    const Rows shard = owned_rows(rows, owner, ranks);
    const std::int64_t first = shard.first * width;
    const std::int64_t end = first + shard.count * width;
    const std::int64_t window = std::clamp(near - kWindow / 2, first, std::max(first, end - kWindow));
    const std::int64_t step = owned_rows(rows, 0, ranks).count;
    for (std::int64_t cut = step; cut < rows; cut += step) {
      // Uneven shards that are joined in another order move by what is left after a cut.
      for (const std::int64_t shift : std::set{cut, -cut, rows - cut, cut - rows}) {
        if (matches(window, std::min(end, window + kWindow), shift * width) && matches(first, end, shift * width)) {
          return MovedShard{{owner, ranks, shard}, std::max<std::int64_t>(0, shard.first + shift), error};
        }
      }
    }
  }
  return {};
}

std::optional<int> ranks_that_cut(at::IntArrayRef whole, at::IntArrayRef part, const std::vector<int>& rank_counts) {
  if (whole.empty() || part.empty() || whole.slice(1) != part.slice(1) || part[0] >= whole[0]) return {};
  for (const int ranks : rank_counts) {
    for (const int owner : {0, ranks - 1}) {
      if (owned_rows(whole[0], owner, ranks).count == part[0]) return ranks;
    }
  }
  return {};
}

}  // namespace isoshard::parity
