// What a comparison keeps of each pair of tensors, until all have been seen and can be judged beside each other.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "isoshard/comparison.h"
#include "parity/statistics.h"

namespace isoshard::parity {

struct Side {
  bool is_listed = false;
  bool has_values = false;
  std::vector<std::int64_t> shape;
  at::ScalarType dtype = at::kDouble;
  std::optional<at::ScalarType> stored_dtype;
  std::optional<at::ScalarType> compute_dtype;
  Survey survey;
  std::optional<bool> has_short_values;
  std::optional<LostShard> lost;
};

struct Pair {
  std::string name;
  std::string layer;
  std::array<Side, 2> sides;
  std::optional<bool> weights_differ;
  std::string weight_hash;  // Empty if unknown.
  std::vector<double> healthy_errors;

  // Only if both have values, in one shape.
  std::int64_t elements = 0;
  std::optional<Distance> distance;
  std::optional<MovedShard> moved;
  RowPattern rows;

  std::size_t dimensions() const { return sides[0].shape.size(); }
  bool is_named(const char* part) const;
  bool is_table() const;
  bool is_norm() const;
  bool is_router() const { return is_named("router") || is_named(".gate."); }
};

}  // namespace isoshard::parity

namespace isoshard {

struct Evidence {
  std::array<ComparedRun, 2> runs;
  std::optional<at::ScalarType> compute_dtype;
  std::vector<parity::Pair> pairs;
  std::vector<BrokenTie> broken_ties;
};

}  // namespace isoshard
