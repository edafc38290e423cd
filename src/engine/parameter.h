// One parameter of a unit: the tensor that the forward computes with, and the taps that take its gradient.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "engine/local_gradient.h"
#include "engine/torch_internals.h"
#include "isoshard/parameter_store.h"
#include "layout/layout.h"

namespace isoshard {

// The shape with the cut dimension first.
std::vector<std::int64_t> cut_shape_of(const StoredParameter& stored);

class Parameter : public std::enable_shared_from_this<Parameter> {
 public:
  // Runs `accept` if this backward's gradients count. Autograd's threads call it.
  using GradientGate = std::function<void(const std::function<void()>& accept)>;

  // What a parameter takes from its unit.
  struct Setting {
    at::ScalarType compute_dtype;
    c10::Device compute_device;
    bool is_replicated;
    int owners;
    GradientGate gate;
    std::function<at::Tensor(const at::Tensor&)> unwrap_gradient;
  };

  Parameter(StoredParameter stored, Setting setting);

  // This replica's sum, while it is not shared with the others.
  at::Tensor kept_for_replicas;

  const StoredParameter& stored() const { return stored_; }
  const std::string& name() const { return stored_.names.front(); }
  at::ScalarType compute_dtype() const { return compute_dtype_; }

  // The shape that is cut into shards, with the cut dimension first. Every rank keeps a scalar, so it counts as one row
  // for each.
  const std::vector<std::int64_t>& cut_shape() const { return cut_shape_; }

  // A view of the parameter, its gradient or a shard of either, with the cut dimension first.
  at::Tensor rows_first(const at::Tensor& tensor) const;
  at::Tensor flat_rows(const at::Tensor& tensor) const;

  // Whether `stored` is still this parameter, perhaps with other values or newly frozen.
  bool can_follow(const StoredParameter& stored) const;
  void follow(const StoredParameter& stored);

  // For `ParameterStore::adopt`, and its answer.
  at::Tensor make_gathered();
  void set_leaf(at::Tensor leaf);
  void set_assembled_leaf(at::Tensor leaf);

  // No bytes if the forward can use the stored parameter as it is.
  Extent gathered_extent() const;
  void attach(const at::Tensor& bytes);
  void detach(const std::string& unit_name, bool keeps_size);

  bool shares_memory_with(const at::Tensor& tensor) const;

  // Whether the gathered copy was changed since the last call.
  bool was_written();

  bool is_accumulated_by(const internals::Node* node) const { return gathered_tap_.node.get() == node; }
  bool is_computed_with(const at::Tensor& tensor) const { return leaf_.is_same(tensor); }

  // Undefined unless this is a trainable table.
  at::Tensor lookup_sink();

  bool awaits_gradient(const internals::GraphTask& task) const;
  void forget_arrivals();
  LocalGradient& gradient() { return gradient_; }

  // This rank's term of the fold, in `cut_shape`, or undefined.
  at::Tensor take_term();

 private:
  struct Tap {
    internals::NodeRef node;  // Held, so that every graph uses this one.
    bool has_fired = false;
  };

  void tap_leaves();
  void tap(Tap Parameter::*tap, const at::Tensor& leaf, LocalGradient::Source source);
  void receive(LocalGradient::Source source, const at::Tensor& gradient);

  StoredParameter stored_;
  std::vector<std::int64_t> cut_shape_;
  at::ScalarType stored_dtype_;
  c10::Device stored_device_;
  c10::Device device_;
  at::ScalarType compute_dtype_;
  bool is_replicated_;
  bool needs_copy_;
  GradientGate gate_;
  std::function<at::Tensor(const at::Tensor&)> unwrap_gradient_;

  at::Tensor hollow_;  // Not the leaf itself, whose `.data` a user can point elsewhere.
  at::Tensor leaf_;
  at::Tensor sink_;
  std::int64_t version_ = 0;
  Tap gathered_tap_;
  Tap stored_tap_;
  LocalGradient gradient_;
};

}  // namespace isoshard
