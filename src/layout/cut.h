// Which elements of each gradient a rank adds up. Under HSDP the replicas divide their shard between them, so every
// rank folds about 1/W of a gradient, however many replicas there are. A replicated unit is one shard.
#pragma once

#include <cstddef>
#include <utility>
#include <vector>

#include "layout/layout.h"

namespace isoshard {

class Cut {
 public:
  // The `shapes` count elements, as if each were one byte.
  Cut(std::vector<Extent> shapes, int shards, int replicas)
      : shapes_(std::move(shapes)), shards_(shards), replicas_(replicas) {}

  std::size_t parameters() const { return shapes_.size(); }
  int ranks() const { return shards_ * replicas_; }

  // In elements of the flat whole.
  Rows shard(std::size_t parameter, int rank) const {
    const auto [rows, row_elements] = shapes_[parameter];
    const Rows own = owned_rows(rows, rank % shards_, shards_);
    return {own.first * row_elements, own.count * row_elements};
  }

  Rows piece(std::size_t parameter, int rank) const {
    const Rows whole = shard(parameter, rank);
    const Rows part = owned_rows(whole.count, rank / shards_, replicas_);
    return {whole.first + part.first, part.count};
  }

 private:
  std::vector<Extent> shapes_;
  int shards_;
  int replicas_;
};

}  // namespace isoshard
