#include "unit/parameter.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>
#include <utility>

#include "device/bytes.h"
#include "device/fold.h"
#include "isoshard/error.h"
#include "isoshard/fingerprint.h"
#include "isoshard/precision.h"

namespace isoshard {

std::vector<std::int64_t> cut_shape_of(const StoredParameter& stored) {
  std::vector<std::int64_t> shape = stored.shape;
  if (!shape.empty())
    std::rotate(shape.begin(), shape.begin() + stored.shard_dim, shape.begin() + stored.shard_dim + 1);
  return shape;
}

Parameter::Parameter(StoredParameter stored, Setting setting)
    : stored_(std::move(stored)),
      setting_(std::move(setting)),
      cut_shape_(stored_.shape.empty() && !setting_.is_replicated ? std::vector<std::int64_t>{setting_.owners}
                                                                  : cut_shape_of(stored_)),
      stored_dtype_(stored_.values.scalar_type()),
      stored_device_(stored_.values.device()),
      needs_copy_(!stored_.is_assembled &&
                  (!setting_.is_replicated || compute_dtype() != stored_dtype_ || stored_.is_written)) {
  const auto unwrap = [store = setting_.store, index = setting_.index](const at::Tensor& gradient) {
    return store->unwrap_gradient(index, gradient);
  };
  taps_ = std::make_shared<GradientTaps>(GradientTaps::Setting{name(), setting_.is_replicated, setting_.compute_device,
                                                               setting_.gate, unwrap, stored_.is_wrapped});
}

at::ScalarType Parameter::grad_dtype(at::ScalarType widest_term) const {
  if (stored_.takes_any_grad_dtype) return c10::promoteTypes(stored_dtype_, widest_term);
  return stored_.grad_dtype.value_or(stored_dtype_);
}

at::ScalarType Parameter::sum_dtype(at::ScalarType widest_term) const {
  return c10::promoteTypes(widened(grad_dtype(widest_term)), widest_term);
}

at::Tensor Parameter::rows_first(const at::Tensor& tensor) const {
  return stored_.shard_dim == 0 ? tensor : tensor.movedim(stored_.shard_dim, 0);
}

at::Tensor Parameter::flat_rows(const at::Tensor& tensor) const {
  return view_flat(rows_first(tensor).contiguous(), tensor.scalar_type());
}

bool Parameter::can_follow(const StoredParameter& stored) const {
  const auto kind = [](const StoredParameter& p) {
    return std::tie(p.shape, p.strides, p.names, p.compute_dtype, p.is_written, p.is_assembled, p.shard_dim,
                    p.is_wrapped, p.grad_dtype, p.takes_any_grad_dtype);
  };
  return stored.values.scalar_type() == stored_dtype_ && stored.values.device() == stored_device_ &&
         kind(stored) == kind(stored_);
}

void Parameter::follow(const StoredParameter& stored) {
  const bool is_new = !version_ || !stored.values.is_same(stored_.values);
  // These are made anew for every forward.
  if (is_new && !stored.is_assembled && !stored.is_derived) ++replacements_;
  stored_.values = stored.values;
  stored_.requires_grad = stored.requires_grad;
  if (!needs_copy_ && !stored_.is_assembled) leaf_ = stored.values;
  tap(is_new);
  taps_->follow_current_stream();
}

void Parameter::set_requires_grad(bool requires_grad) {
  stored_.requires_grad = requires_grad;
  taps_->set_frozen(!requires_grad);
  if (has_own_leaf() && leaf_.defined() && leaf_.requires_grad() != requires_grad) {
    leaf_.set_requires_grad(requires_grad);
    if (requires_grad) taps_->tap({}, leaf_);
  }
}

void Parameter::tap(bool is_new_parameter) {
  set_requires_grad(stored_.requires_grad);
  const bool is_tapped = taps_->has_parameter() && (!leaf_.defined() || taps_->is_tapping(leaf_));
  if (!is_new_parameter && (is_tapped || !stored_.requires_grad)) return;
  at::Tensor parameter = setting_.store->parameter(setting_.index);
  if (!parameter.defined()) parameter = stored_.values;
  version_.emplace(parameter);
  if (!stored_.requires_grad || !parameter.requires_grad()) {
    taps_->let_go_of_parameter();
    parameter.reset();
  }
  if (stored_.requires_grad) taps_->tap(parameter, has_own_leaf() ? leaf_ : at::Tensor());
}

// A copy's new accumulator fills the copy's `.grad`, which is exchanged too. A replicated parameter's would fill its
// own.
void Parameter::follow_accumulator() {
  if (!has_own_leaf() && leaf_.defined() && leaf_.requires_grad() && !taps_->is_tapping(leaf_)) taps_->tap(leaf_, {});
}

void Parameter::let_go_of_shard() {
  if (!setting_.is_replicated) taps_->let_go_of_parameter();
}

std::int64_t Parameter::count_changes() const {
  // No counter moves this far between two looks, so a new tensor's lower count cannot hide its arrival.
  constexpr std::int64_t kReplacement = std::int64_t{1} << 34;
  if (stored_.is_derived || !version_) return 0;
  return kReplacement * replacements_ + version_->now() + internals::Version(stored_.values).now();
}

at::Tensor Parameter::make_gathered() {
  if (!needs_copy_ && !stored_.is_assembled) return {};
  copy_.emplace(stored_.shape, stored_.strides, at::TensorOptions(compute_dtype()).device(setting_.compute_device));
  return copy_->tensor();
}

void Parameter::set_leaf(at::Tensor leaf) {
  leaf_ = std::move(leaf);
  if (needs_copy_) copy_->set_leaf(leaf_);
  if (!has_own_leaf() || !leaf_.defined()) return;
  if (stored_.takes_any_grad_dtype || stored_.grad_dtype) {
    leaf_.set_grad_dtype(stored_.grad_dtype);
  } else if (setting_.cast_grad_dtype && compute_dtype() != stored_dtype_) {
    leaf_.set_grad_dtype(c10::promoteTypes(compute_dtype(), *setting_.cast_grad_dtype));
  }
}

void Parameter::set_assembled_leaf(at::Tensor leaf) {
  if (leaf.is_same(leaf_)) return;
  set_leaf(std::move(leaf));
  tap(/*is_new_parameter=*/true);
}

Extent Parameter::gathered_extent() const { return needs_copy_ ? extent_of(cut_shape_, compute_dtype()) : Extent{}; }

// Plain PyTorch refuses a backward that needs a weight which has been changed since its forward. Here that backward
// would get the new values from this gather.
void Parameter::note_gather() {
  if (!needs_copy_ || stored_.is_derived || !version_) return;
  const std::int64_t version = version_->now();
  if (std::exchange(version_at_last_gather_, version).value_or(version) != version) copy_->invalidate_graphs();
}

void Parameter::attach(const at::Tensor& bytes, bool keeps_memory) {
  if (!needs_copy_) return;
  const at::Tensor& values = copy_->values();
  const ByteRange all{0, static_cast<std::int64_t>(values.nbytes())};
  at::Tensor memory = view_bytes(bytes, all);
  if (stored_.is_written || !stored_.strides.empty() || stored_.shard_dim != 0) {
    memory = kept_memory_.defined() ? kept_memory_ : allocate_bytes(all.size, setting_.compute_device);
    kept_memory_ = keeps_memory ? memory : at::Tensor();
    const at::Tensor rows =
        rows_first(view_bytes(memory, all, compute_dtype()).as_strided(values.sizes(), values.strides()));
    rows.copy_(view_bytes(bytes, all, compute_dtype()).view(rows.sizes()));
  }
  copy_->attach(memory);
  was_written_ = false;
  last_fingerprint_ = has_hidden_writes_ ? fingerprint_copy() : std::nullopt;
  if (!is_rounded() || !must_keep_writes() || (has_run_forward_ && !has_counted_writes_)) return;
  copy_->mirror_writes([this] {
    at::Tensor twin = at::zeros_like(copy_->values(), stored_dtype_);
    const at::Tensor rows = own_rows(twin);
    rows.copy_(stored_.values.variable_data().reshape(rows.sizes()));
    return twin;
  });
}

bool Parameter::is_rounded() const {
  return compute_dtype() != stored_dtype_ && c10::elementSize(compute_dtype()) <= c10::elementSize(stored_dtype_);
}

at::Tensor Parameter::own_rows(const at::Tensor& whole) const {
  if (setting_.is_replicated || whole.dim() == 0) return whole;
  const Rows rows = owned_rows(cut_shape_.front(), setting_.owner, setting_.owners);
  return whole.narrow(stored_.shard_dim, rows.first, rows.count);
}

// Between them the ranks' own rows cover the copy. On an accelerator, looking at those would make the CPU wait.
std::optional<std::uint64_t> Parameter::fingerprint_copy() const {
  if (!must_keep_writes()) return {};
  if (!has_run_forward_ || has_hidden_writes_) return fingerprint_of(copy_->values());
  if (!setting_.compute_device.is_cpu()) return {};
  return fingerprint_of(own_rows(copy_->values()));
}

void Parameter::watch_copy() {
  if (!last_fingerprint_) last_fingerprint_ = fingerprint_copy();
}

void Parameter::detach(const std::string& unit_name) {
  if (!needs_copy_) return;
  copy_->detach(setting_.store->exposes_released_copies(),
                "isoshard: '" + name() + "' of unit '" + unit_name +
                    "' was used after its gathered copy was released. Run the module through its wrapper, "
                    "clone what you keep of a parameter, or set reshard_after_forward=False.");
}

bool Parameter::shares_memory_with(const at::Tensor& tensor) const {
  return needs_copy_ && tensor.defined() && tensor.has_storage() && tensor.is_alias_of(copy_->values());
}

Write Parameter::take_write(bool ends_forward, bool was_shown) {
  if (!needs_copy_) return {};
  Write write = copy_->take_write(name());
  if (stored_.is_written) return {};
  if (write.kind == Write::Kind::Counted) {
    has_counted_writes_ = true;
  } else if ((ends_forward || was_shown) && last_fingerprint_ && last_fingerprint_ != fingerprint_copy()) {
    has_hidden_writes_ = true;
    write.kind = Write::Kind::Hidden;
  }
  was_written_ = was_written_ || write.kind != Write::Kind::None;
  const bool ends_first_forward = ends_forward && !std::exchange(has_run_forward_, true);
  if (ends_first_forward && !has_counted_writes_) copy_->stop_mirroring();
  if (ends_first_forward || write.kind != Write::Kind::None) last_fingerprint_ = fingerprint_copy();
  return write;
}

void Parameter::store_write(const std::string& unit_name, const Write& write) {
  if (is_rounded() && !write.twin.defined()) {
    throw Error("in unit '", unit_name, "', '", name(), "' was changed in place while it was cast to ",
                dtype_name(compute_dtype()), ", and the change cannot reach its ", dtype_name(stored_dtype_),
                " values without loss. Make it outside the forward, after calling reshard(), or keep its dtype with ",
                "MixedPrecisionPolicy(overrides=...). Operators such as mul_, add_, clamp_ and masked_fill_ also ",
                "work, if the first forward already writes to it.");
  }
  // This alias moves no version counter. The write has moved the copy's, if it is of a kind that should.
  const at::Tensor values = stored_.values.variable_data();
  const at::Tensor written =
      own_rows(is_rounded() ? write.twin : copy_->values()).to(values.device()).reshape(values.sizes());
  const at::Tensor as_gathered = at::empty(values.sizes(), written.options());
  cast_into(values, as_gathered);
  if (bits_of(written).equal(bits_of(as_gathered))) return;
  if (stored_.is_derived) {
    throw Error("in unit '", unit_name, "', '", name(), "' was changed in place while it was gathered, and the change ",
                "cannot reach the stored tensor. Change parameters outside the forward, after calling reshard().");
  }
  values.copy_(written);
}

at::Tensor Parameter::lookup_sink() {
  if (stored_.is_assembled || !leaf_.requires_grad() || leaf_.dim() != 2 || !leaf_.is_floating_point()) return {};
  return taps_->lookup_sink(leaf_, widened(compute_dtype()));
}

at::Tensor Parameter::take_assigned_gradient() {
  return has_assigned_gradient() ? std::exchange(leaf_.mutable_grad(), {}) : at::Tensor();
}

at::Tensor Parameter::as_term(const at::Tensor& gradient) const {
  if (!gradient.defined()) return {};
  return (gradient.dim() == 0 ? gradient.expand(cut_shape_) : rows_first(gradient)).contiguous();
}

}  // namespace isoshard
