#include "parity/statistics.h"

#include <ATen/ops/view_as_real.h>

#include <algorithm>
#include <cmath>
#include <set>

namespace isoshard::parity {
namespace {

// Small enough to stay in cache.
constexpr std::int64_t kBlock = 1 << 15;

at::Tensor widened_block(const at::Tensor& flat, std::int64_t first) {
  return flat.slice(0, first, first + kBlock).to(at::kDouble).contiguous();
}

// Calls `visit(index, a, b)` for each place.
template <typename Visit>
void for_each_pair(const at::Tensor& first, const at::Tensor& second, const Visit& visit) {
  for (std::int64_t start = 0; start < first.numel(); start += kBlock) {
    const at::Tensor a = widened_block(first, start);
    const at::Tensor b = second.is_same(first) ? a : widened_block(second, start);
    const double* a_values = a.const_data_ptr<double>();
    const double* b_values = b.const_data_ptr<double>();
    const std::int64_t count = a.numel();
    for (std::int64_t index = 0; index < count; ++index) visit(start + index, a_values[index], b_values[index]);
  }
}

// A power of two, so that scaling rounds nothing.
double scale_for(double largest) {
  return largest == 0 ? 1 : std::ldexp(1.0, std::clamp(-std::ilogb(largest), -1000, 1000));
}

struct RowSums {
  std::int64_t row = 0;
  double squares = 0;
  double differences = 0;
  double second_squares = 0;
  double products = 0;

  double error() const { return std::sqrt(differences / squares); }
  RowFit fit() const {
    return {products / squares, std::sqrt(std::max(0.0, 1 - products / squares * (products / second_squares)))};
  }
};

double pooled_error(const std::vector<RowSums>& rows, std::size_t first, std::size_t end) {
  RowSums total;
  for (std::size_t index = first; index < std::min(end, rows.size()); ++index) {
    total.squares += rows[index].squares;
    total.differences += rows[index].differences;
  }
  return total.error();
}

// A match must remove this much of the error. Unrelated values leave all of it.
constexpr double kMatch = 0.5;
// Enough elements that they do not match by chance, and few enough to try every shard.
constexpr std::int64_t kWindow = 64;
constexpr std::int64_t kFewestMatched = 4;

int owner_of(std::int64_t row, std::int64_t rows, int ranks) {
  return static_cast<int>(row / owned_rows(rows, 0, ranks).count);
}

}  // namespace

at::Tensor flattened(const at::Tensor& tensor) {
  const at::Tensor plain = tensor.detach().cpu().resolve_conj();
  return (plain.is_complex() ? at::view_as_real(plain) : plain).reshape(-1);
}

double quantile(std::vector<double> values, double share) {
  if (values.empty()) return 0;
  const auto place = values.begin() + static_cast<std::ptrdiff_t>(share * static_cast<double>(values.size() - 1));
  std::nth_element(values.begin(), place, values.end());
  return *place;
}

Survey survey(const at::Tensor& flat) {
  Survey result;
  Span zeros;
  for_each_pair(flat, flat, [&](std::int64_t index, double value, double /*same*/) {
    if (value == 0) {
      if (++zeros.count > result.longest_zeros.count) result.longest_zeros = zeros;
      return;
    }
    zeros = {index + 1, 0};
    ++result.nonzeros;
    if (std::isfinite(value)) {
      result.largest = std::max(result.largest, std::abs(value));
    } else {
      ++(std::isnan(value) ? result.nans : result.infinities);
    }
  });
  return result;
}

double Distance::factor() const { return std::copysign(norms[1] / norms[0], cosine); }
double Distance::error_after_factor() const { return std::sqrt(std::max(0.0, 2 - 2 * std::abs(cosine))); }

Distance distance(const at::Tensor& first, const at::Tensor& second, double largest) {
  const double scale = scale_for(largest);
  Distance result;
  std::array<double, 2> squares{};
  double differences = 0;
  double products = 0;
  for_each_pair(first, second, [&](std::int64_t index, double a, double b) {
    if (a != b && !(std::isnan(a) && std::isnan(b))) ++result.unequal;
    if (a == b && std::signbit(a) != std::signbit(b)) ++result.unlike_zeros;
    if (!std::isfinite(a) || !std::isfinite(b)) return;
    if (std::abs(b - a) > result.largest_difference) {
      result.largest_difference = std::abs(b - a);
      result.largest_at = index;
      result.values_there = {a, b};
    }
    a *= scale;
    b *= scale;
    squares[0] += a * a;
    squares[1] += b * b;
    products += a * b;
    differences += (b - a) * (b - a);
  });
  result.norms = {std::sqrt(squares[0]) / scale, std::sqrt(squares[1]) / scale};
  result.difference = std::sqrt(differences) / scale;
  result.cosine = products == 0 ? 0 : products / std::sqrt(squares[0]) / std::sqrt(squares[1]);
  return result;
}

RowPattern row_pattern(const at::Tensor& first, const at::Tensor& second, std::int64_t rows, double largest) {
  constexpr std::size_t kHeaviest = 3;
  constexpr std::size_t kMostFits = 2048;
  constexpr double kPointSpacing = 1.08;  // About 30 points for each tenfold of rows.
  const double scale = scale_for(largest);
  const std::int64_t width = first.numel() / rows;
  std::vector<RowSums> sums;
  RowSums row;
  RowPattern pattern;
  std::array<double, 2> squares{};
  for_each_pair(first, second, [&](std::int64_t index, double a, double b) {
    row.squares += a * scale * (a * scale);
    row.differences += (b - a) * scale * ((b - a) * scale);
    row.second_squares += b * scale * (b * scale);
    row.products += a * scale * (b * scale);
    if (index + 1 < (row.row + 1) * width) return;
    const std::array own{row.squares, row.second_squares};
    for (const std::size_t side : {0, 1}) {
      squares.at(side) += own.at(side);
      if (own.at(side) == 0 || own.at(1 - side) != 0) continue;
      ++pattern.alone.at(side);
      pattern.share_alone.at(side) += own.at(side);
    }
    if (row.squares > 0 && std::isfinite(row.differences)) sums.push_back(row);
    row = {row.row + 1};
  });
  if (sums.empty() || squares[1] == 0) return {};
  for (const std::size_t side : {0, 1}) {
    pattern.share_alone.at(side) = std::sqrt(pattern.share_alone.at(side) / squares.at(side));
  }
  for (std::size_t place = 0; place < sums.size(); place += sums.size() / kMostFits + 1) {
    if (sums[place].second_squares > 0) pattern.fits.push_back(sums[place].fit());
  }
  std::sort(sums.begin(), sums.end(), [](const RowSums& a, const RowSums& b) { return a.squares > b.squares; });
  for (std::size_t place = 0; place < sums.size();) {
    const std::size_t end = std::max(place + 1, static_cast<std::size_t>(static_cast<double>(place) * kPointSpacing));
    pattern.profile.push_back({static_cast<std::int64_t>(place) + 1, sums[place].row, pooled_error(sums, place, end)});
    place = end;
  }
  pattern.heaviest_error = pooled_error(sums, 0, kHeaviest);
  const auto middle = sums.begin() + static_cast<std::ptrdiff_t>(sums.size() / 2);
  std::nth_element(sums.begin(), middle, sums.end(),
                   [](const RowSums& a, const RowSums& b) { return a.error() < b.error(); });
  pattern.median_error = middle->error();
  return pattern;
}

std::optional<bool> has_short_values(const at::Tensor& flat, int ranks) {
  constexpr std::int64_t kSamples = 1024;
  constexpr int kEnough = 32;
  // A mean over three ranks is rounded once more, so a value counts if it is within that of a short one.
  const auto fits_in = [](double value, int bits) {
    int exponent = 0;
    const double digits = std::ldexp(std::frexp(value, &exponent), bits);
    return std::abs(digits - std::round(digits)) <= std::ldexp(1.0, bits - 23);
  };
  const at::Tensor sample = flat.slice(0, 0, flat.numel(), flat.numel() / kSamples + 1);
  int counted = 0;
  int short_ones = 0;
  for_each_pair(sample, sample, [&](std::int64_t /*index*/, double value, double /*same*/) {
    // Counts and round numbers are short in any dtype.
    if (!std::isfinite(value) || value == std::round(value) || fits_in(value * ranks, 4)) return;
    ++counted;
    if (fits_in(value * ranks, 16)) ++short_ones;
  });
  return counted < kEnough ? std::nullopt : std::optional(2 * short_ones > counted);
}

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
