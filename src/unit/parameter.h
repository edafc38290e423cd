// One parameter of a unit: the stored values, the tensor that the forward computes with, and the way of its gradient.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "autograd/gradient_taps.h"
#include "autograd/torch_internals.h"
#include "isoshard/parameter_store.h"
#include "layout/layout.h"
#include "unit/gathered_copy.h"
#include "unit/kept_gradient.h"

namespace isoshard {

// The shape with the cut dimension first.
std::vector<std::int64_t> cut_shape_of(const StoredParameter& stored);

class Parameter {
 public:
  // What a parameter takes from its unit.
  struct Setting {
    ParameterStore* store;
    std::size_t index;
    at::ScalarType compute_dtype;
    std::optional<at::ScalarType> cast_grad_dtype;
    c10::Device compute_device;
    bool is_replicated;
    int owner;
    int owners;
    GradientTaps::Gate gate;
  };

  Parameter(StoredParameter stored, Setting setting);

  KeptGradient kept;

  const StoredParameter& stored() const { return stored_; }
  const std::string& name() const { return stored_.names.front(); }
  at::ScalarType compute_dtype() const { return setting_.compute_dtype; }
  // The dtype of a new `.grad`, given the widest of the terms that go into it.
  at::ScalarType grad_dtype(at::ScalarType widest_term) const;
  // In which its terms add up.
  at::ScalarType sum_dtype(at::ScalarType widest_term) const;

  // The shape that is cut into shards, with the cut dimension first. Every rank keeps a scalar, so it counts as one row
  // for each.
  const std::vector<std::int64_t>& cut_shape() const { return cut_shape_; }

  // A view of the parameter, its gradient or a shard of either, with the cut dimension first.
  at::Tensor rows_first(const at::Tensor& tensor) const;
  at::Tensor flat_rows(const at::Tensor& tensor) const;

  // Whether `stored` is still this parameter, perhaps with other values or newly frozen.
  bool can_follow(const StoredParameter& stored) const;
  void follow(const StoredParameter& stored);
  void set_requires_grad(bool requires_grad);
  // For after a forward, which may have given the parameter a new one.
  void follow_accumulator();
  void let_go_of_shard();

  // Grows when torch sees a write to the stored values, or they are replaced.
  std::int64_t count_changes() const;
  std::int64_t count_replacements() const { return replacements_; }

  // For `ParameterStore::adopt`, and its answer.
  at::Tensor make_gathered();
  void set_leaf(at::Tensor leaf);
  void set_assembled_leaf(at::Tensor leaf);

  // No bytes if the forward can use the stored parameter as it is.
  Extent gathered_extent() const;
  // Call it as a gather reads the stored values.
  void note_gather();
  void attach(const at::Tensor& bytes, bool keeps_memory);
  void detach(const std::string& unit_name);

  bool shares_memory_with(const at::Tensor& tensor) const;

  bool must_keep_writes() const { return needs_copy_ && !stored_.is_written && !stored_.is_derived; }
  at::Tensor own_rows(const at::Tensor& whole) const;

  void watch_copy();
  // It is `Hidden` only after `watch_copy`: at the end of a forward, or if the copy `was_shown` to a script outside
  // one.
  Write take_write(bool ends_forward, bool was_shown);
  // Whether `take_write` has found one since `attach`.
  bool was_written() const { return was_written_; }
  // Takes this rank's rows of it into the stored values. Throws if the copy's dtype may have lost some of it.
  void store_write(const std::string& unit_name, const Write& write);
  const at::Tensor& gathered_values() const { return copy_->values(); }

  bool is_computed_with(const at::Tensor& tensor) const { return leaf_.is_same(tensor); }

  // Undefined unless this is a trainable table.
  at::Tensor lookup_sink();

  GradientTaps& taps() const { return *taps_; }
  LocalGradient& gradient() const { return taps_->gradient(); }

  // A gradient that the user gave the copy's `.grad`, as pipelines do, is one of this rank's.
  bool has_assigned_gradient() const { return has_own_leaf() && leaf_.defined() && leaf_.grad().defined(); }
  at::Tensor take_assigned_gradient();

  // A whole gradient as a term of the fold: contiguous, and in `cut_shape`. Undefined stays so.
  at::Tensor as_term(const at::Tensor& gradient) const;

 private:
  bool has_own_leaf() const { return needs_copy_ || (stored_.is_assembled && !setting_.is_replicated); }
  void tap(bool is_new_parameter);
  // Whether the copy holds the stored values only to rounding.
  bool is_rounded() const;
  std::optional<std::uint64_t> fingerprint_copy() const;

  StoredParameter stored_;
  Setting setting_;
  std::vector<std::int64_t> cut_shape_;
  at::ScalarType stored_dtype_;
  c10::Device stored_device_;
  bool needs_copy_;

  std::optional<GatheredCopy> copy_;
  at::Tensor kept_memory_;  // For a copy that cannot lie in the unit's, and is to keep its address.
  at::Tensor leaf_;
  std::shared_ptr<GradientTaps> taps_;

  // The counter of the tensor that users hold, which `.data` bypasses, as it does for autograd.
  std::optional<internals::Version> version_;
  std::int64_t replacements_ = 0;
  std::optional<std::int64_t> version_at_last_gather_;

  // Looking closely for writes is slow, so the first forward shows whether the model makes any.
  bool has_run_forward_ = false;
  bool has_counted_writes_ = false;
  bool has_hidden_writes_ = false;  // Which move no counter, as in `weight[0].data.zero_()`.
  bool was_written_ = false;
  // The copy's last hash. The stored values cannot tell, since they may be what has changed.
  std::optional<std::uint64_t> last_fingerprint_;
};

}  // namespace isoshard
