// The Muon update. Each matrix is orthogonalised whole, by one rank, so the result is the same however shards are cut.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <vector>

#include "isoshard/engine.h"

namespace isoshard {

// What the learning rate of an m by n matrix is multiplied by.
enum class MuonScaling : std::uint8_t {
  Original,    // sqrt(max(1, m / n))
  MatchAdamW,  // 0.2 sqrt(max(m, n))
  Spectral,    // sqrt(m / n)
};

struct MuonOptions {
  double learning_rate = 1e-3;
  double weight_decay = 0.1;
  double momentum = 0.95;
  bool nesterov = true;
  // Of the Newton-Schulz iteration.
  std::array<double, 3> coefficients{3.4445, -4.7750, 2.0315};
  double epsilon = 1e-7;
  int iterations = 5;
  MuonScaling scaling = MuonScaling::Original;
};

// This rank's shard of a matrix, or of a stack of matrices along the first of three dimensions.
struct MuonTensors {
  at::Tensor parameter;
  at::Tensor gradient;
  at::Tensor momentum;
  std::vector<std::int64_t> shape;  // Of the whole.
  std::int64_t shard_dim = 0;
  int shards = 1;  // Each run of this many neighbouring ranks holds the whole, cut as by torch.chunk.
  MuonOptions options;
};

// Collective. Every rank gives the same parameters, in the same order. If that is not so, or a tensor does not fit, all
// throw and nothing has changed.
void muon_step(const Engine& engine, const std::vector<MuonTensors>& tensors);

}  // namespace isoshard
