// Runs many ranks as threads, and gives them a small model with no front end.
#pragma once

#include <ATen/ATen.h>
#include <gtest/gtest.h>

#include <thread>

#include "isoshard/rows.h"
#include "isoshard/step.h"
#include "local_cluster.h"

namespace isoshard {

// Delays that are long beside a tiny layer's work, and thresholds at which each layer is a bucket of its own.
inline LocalCluster::Options unruly(int ranks, std::uint32_t seed = 0) {
  return {.ranks = ranks,
          .longest_delay = std::chrono::microseconds(300),
          .seed = seed,
          .settings = {.timeout = std::chrono::seconds(120), .threshold_divisor = 1 << 20}};
}

inline void on_threads(int ranks, const std::function<void(int rank)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&body, rank] {
      try {
        at::set_num_threads(1);
        body(rank);
      } catch (const std::exception& error) {
        ADD_FAILURE() << "on rank " << rank << ": " << error.what();
      }
    });
  }
}

inline bool have_same_bits(const at::Tensor& a, const at::Tensor& b) {
  return a.defined() && a.sizes() == b.sizes() && a.contiguous().view(at::kInt).equal(b.contiguous().view(at::kInt));
}

inline constexpr std::int64_t kWidth = 70;  // On 64 ranks, some own two rows and some none.

// The same on every thread, with no generator to share.
inline at::Tensor arbitrary(at::IntArrayRef shape, std::int64_t salt) {
  return at::arange(c10::multiply_integers(shape), at::kDouble)
      .mul(0.7)
      .add(salt)
      .square()
      .sin()
      .to(at::kFloat)
      .view(shape);
}

inline std::vector<at::Tensor> weights_of_layer(int layer) {
  return {arbitrary({kWidth, kWidth}, layer).div(8), arbitrary({kWidth}, 100 + layer)};
}

inline at::Tensor apply_layer(const at::Tensor& x, const std::vector<at::Tensor>& weights) {
  return at::linear(x, weights[0], weights[1]).tanh();
}

inline at::Tensor micro_batch(std::int64_t k) { return arbitrary({2, kWidth}, 1000 + k); }

// By layer and parameter, from plain autograd.
using LayerGradients = std::vector<std::vector<at::Tensor>>;

inline LayerGradients plain_gradients(int layers, std::int64_t k) {
  LayerGradients weights;
  at::Tensor x = micro_batch(k);
  for (int layer = 0; layer < layers; ++layer) {
    for (const at::Tensor& weight : weights.emplace_back(weights_of_layer(layer))) weight.requires_grad_();
    x = apply_layer(x, weights.back());
  }
  x.square().sum().backward();
  for (auto& layer : weights) layer = {layer[0].grad(), layer[1].grad()};
  return weights;
}

// The left fold over these micro-batches.
inline LayerGradients plain_sum(int layers, const std::vector<std::int64_t>& micro_batches) {
  LayerGradients sum = plain_gradients(layers, micro_batches.front());
  for (const std::int64_t k : at::IntArrayRef(micro_batches).slice(1)) {
    const LayerGradients terms = plain_gradients(layers, k);
    for (int layer = 0; layer < layers; ++layer) {
      for (std::size_t index = 0; index < 2; ++index) sum[layer][index] = sum[layer][index] + terms[layer][index];
    }
  }
  return sum;
}

inline std::vector<std::int64_t> first_micro_batches(int count) {
  std::vector<std::int64_t> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

class LayerStore final : public ParameterStore {
 public:
  LayerStore(const std::vector<at::Tensor>& weights, int owner, int owners)
      : owner_(owner), owners_(owners), gradients_(weights.size()) {
    for (const at::Tensor& weight : weights) {
      stored_.push_back({.names = {weight.dim() == 2 ? "weight" : "bias"},
                         .shape = weight.sizes().vec(),
                         .values = own_rows(weight).clone().requires_grad_(owners == 1),
                         .requires_grad = true});
    }
  }

  const std::vector<StoredParameter>& parameters() override { return stored_; }
  std::vector<at::Tensor> adopt(const std::vector<at::Tensor>& gathered) override {
    shown_ = gathered;
    for (std::size_t index = 0; index < shown_.size(); ++index) {
      if (!shown_[index].defined()) shown_[index] = stored_[index].values;
    }
    return gathered;
  }
  void show_gathered() override {}
  void show_stored() override {}
  std::vector<at::Tensor> gradients() override { return gradients_; }
  void set_gradients(const std::vector<at::Tensor>& gradients) override {
    for (std::size_t index = 0; index < gradients.size(); ++index) {
      if (gradients[index].defined()) gradients_[index] = gradients[index];
    }
  }

  const std::vector<at::Tensor>& shown() const { return shown_; }
  void zero_grad() { gradients_.assign(gradients_.size(), {}); }
  bool has_own_rows_of(const std::vector<at::Tensor>& whole) const {
    return std::equal(gradients_.begin(), gradients_.end(), whole.begin(), whole.end(),
                      [&](const at::Tensor& own, const at::Tensor& all) { return have_same_bits(own, own_rows(all)); });
  }

 private:
  at::Tensor own_rows(const at::Tensor& whole) const {
    const Rows rows = owned_rows(whole.size(0), owner_, owners_);
    return whole.narrow(0, rows.first, rows.count);
  }

  int owner_;
  int owners_;
  std::vector<StoredParameter> stored_;
  std::vector<at::Tensor> shown_;
  std::vector<at::Tensor> gradients_;
};

// A unit for each layer, in SUM mode. The first is the root, and its forward holds the others'.
class LayerStack {
 public:
  LayerStack(const Engine& engine, int layers, Strategy strategy = Strategy::Shard, int replicas = 1) {
    const int owners = strategy == Strategy::Shard ? engine.ranks() / replicas : 1;
    std::vector<std::pair<std::string, Unit>> named;
    for (int layer = 0; layer < layers; ++layer) {
      stores.push_back(std::make_shared<LayerStore>(weights_of_layer(layer), engine.rank() % owners, owners));
      units.push_back(Unit("", {{engine, stores.back(), strategy, Precision{}, Placement{replicas}}}));
      units.back().set_behaviour({.divide_factor = 1});
      named.emplace_back("layer " + std::to_string(layer), units.back());
    }
    Unit::link(named);
  }

  void backward(std::int64_t k, int skipped_layer = 0, int layer_without_bias_gradient = 0) const {
    units[0].before_forward();
    at::Tensor x;
    try {
      x = apply_layer(micro_batch(k), stores[0]->shown());
      for (int layer = 1; layer < std::ssize(units); ++layer) {
        if (layer == skipped_layer) continue;
        units[layer].before_forward();
        std::vector<at::Tensor> weights = stores[layer]->shown();
        if (layer == layer_without_bias_gradient) weights[1] = weights[1].detach();
        x = units[layer].after_forward({apply_layer(x, weights)}).front();
      }
    } catch (...) {
      units[0].abandon_forward();
      throw;
    }
    units[0].after_forward({x}).front().square().sum().backward();
  }

  void zero_grad() const {
    for (const auto& store : stores) store->zero_grad();
  }

  bool has(const LayerGradients& expected) const {
    return std::equal(stores.begin(), stores.end(), expected.begin(), expected.end(),
                      [](const auto& store, const auto& whole) { return store->has_own_rows_of(whole); });
  }

  std::vector<std::shared_ptr<LayerStore>> stores;
  std::vector<Unit> units;
};

}  // namespace isoshard
