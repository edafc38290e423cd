#include "engine/parameter.h"

#include <algorithm>
#include <utility>

#include "isoshard/error.h"
#include "tensor/bytes.h"
#include "tensor/fold.h"
#include "tensor/formats.h"

namespace isoshard {

using Source = LocalGradient::Source;

std::vector<std::int64_t> cut_shape_of(const StoredParameter& stored) {
  std::vector<std::int64_t> shape = stored.shape;
  if (!shape.empty())
    std::rotate(shape.begin(), shape.begin() + stored.shard_dim, shape.begin() + stored.shard_dim + 1);
  return shape;
}

Parameter::Parameter(StoredParameter stored, Setting setting)
    : stored_(std::move(stored)),
      cut_shape_(stored_.shape.empty() && !setting.is_replicated ? std::vector<std::int64_t>{setting.owners}
                                                                 : cut_shape_of(stored_)),
      stored_dtype_(stored_.values.scalar_type()),
      stored_device_(stored_.values.device()),
      device_(setting.compute_device),
      compute_dtype_(setting.compute_dtype),
      is_replicated_(setting.is_replicated),
      needs_copy_(!stored_.is_assembled && (!is_replicated_ || compute_dtype_ != stored_dtype_ || stored_.is_written)),
      gate_(std::move(setting.gate)),
      unwrap_gradient_(std::move(setting.unwrap_gradient)) {}

at::Tensor Parameter::rows_first(const at::Tensor& tensor) const {
  return stored_.shard_dim == 0 ? tensor : tensor.movedim(stored_.shard_dim, 0);
}

at::Tensor Parameter::flat_rows(const at::Tensor& tensor) const {
  return view_flat(rows_first(tensor).contiguous(), tensor.scalar_type());
}

bool Parameter::can_follow(const StoredParameter& stored) const {
  return stored.values.scalar_type() == stored_dtype_ && stored.values.device() == stored_device_ &&
         stored.shape == stored_.shape && stored.strides == stored_.strides && stored.names == stored_.names &&
         stored.compute_dtype == stored_.compute_dtype && stored.is_written == stored_.is_written &&
         stored.is_assembled == stored_.is_assembled && stored.shard_dim == stored_.shard_dim &&
         stored.is_wrapped == stored_.is_wrapped;
}

void Parameter::follow(const StoredParameter& stored) {
  stored_.values = stored.values;
  stored_.requires_grad = stored.requires_grad;
  if (!needs_copy_ && !stored_.is_assembled) leaf_ = stored.values;
  tap_leaves();
}

void Parameter::tap_leaves() {
  if (!leaf_.defined()) return;
  if (leaf_.requires_grad() != stored_.requires_grad) leaf_.set_requires_grad(stored_.requires_grad);
  if (!stored_.requires_grad) return;
  tap(&Parameter::gathered_tap_, leaf_, Source::Gathered);
  if (is_replicated_ && needs_copy_) tap(&Parameter::stored_tap_, stored_.values, Source::Stored);
}

at::Tensor Parameter::make_gathered() {
  if (!needs_copy_ && !stored_.is_assembled) return {};
  const auto options = at::TensorOptions().dtype(compute_dtype_).device(device_);
  at::Tensor gathered = internals::make_hollow(stored_.shape, stored_.strides, options);
  hollow_ = gathered.variable_data();
  return gathered;
}

void Parameter::set_leaf(at::Tensor leaf) { leaf_ = std::move(leaf); }

void Parameter::set_assembled_leaf(at::Tensor leaf) {
  leaf_ = std::move(leaf);
  tap_leaves();
}

Extent Parameter::gathered_extent() const { return needs_copy_ ? extent_of(cut_shape_, compute_dtype_) : Extent{}; }

void Parameter::attach(const at::Tensor& bytes) {
  if (!needs_copy_) return;
  const ByteRange all{0, static_cast<std::int64_t>(hollow_.nbytes())};
  at::Tensor memory = view_bytes(bytes, all);
  if (stored_.is_written || !stored_.strides.empty() || stored_.shard_dim != 0) {
    memory = allocate_bytes(all.size, device_);
    const at::Tensor rows =
        rows_first(view_bytes(memory, all, compute_dtype_).as_strided(hollow_.sizes(), hollow_.strides()));
    rows.copy_(view_bytes(bytes, all, compute_dtype_).view(rows.sizes()));
  }
  internals::fill_hollow(hollow_, memory);
  version_ = leaf_._version();
}

void Parameter::detach(const std::string& unit_name, bool keeps_size) {
  if (!needs_copy_) return;
  internals::empty_hollow(hollow_, keeps_size,
                          "isoshard: '" + name() + "' of unit '" + unit_name +
                              "' was used after its gathered copy was released. Run the module through its wrapper, "
                              "clone what you keep of a parameter, or set reshard_after_forward=False.");
}

bool Parameter::shares_memory_with(const at::Tensor& tensor) const {
  return needs_copy_ && tensor.defined() && tensor.has_storage() && tensor.is_alias_of(hollow_);
}

bool Parameter::was_written() {
  if (!needs_copy_) return false;
  if (!stored_.is_wrapped && !leaf_.is_alias_of(hollow_)) {
    leaf_.set_data(hollow_);
    return true;
  }
  if (stored_.is_written) return false;
  return std::exchange(version_, leaf_._version()) != leaf_._version();
}

at::Tensor Parameter::lookup_sink() {
  if (stored_.is_assembled || !leaf_.requires_grad() || leaf_.dim() != 2 || !leaf_.is_floating_point()) return {};
  if (!sink_.defined()) {
    sink_ = internals::make_sink(leaf_, widened(compute_dtype_));
    internals::divert_gradient(internals::node_of(sink_), [weak = weak_from_this()](const at::Tensor& gradient) {
      const auto self = weak.lock();
      if (!self || internals::is_gradient_watched(self->leaf_)) return false;
      self->gate_([&] { self->receive(Source::Lookups, gradient); });
      return true;
    });
  }
  return sink_;
}

bool Parameter::awaits_gradient(const internals::GraphTask& task) const {
  const auto awaits = [&](const Tap& tap) { return tap.node && !tap.has_fired && task.will_run(tap.node.get()); };
  return awaits(gathered_tap_) || awaits(stored_tap_);
}

at::Tensor Parameter::take_term() {
  at::Tensor term = gradient_.take();
  if (!term.defined()) return term;
  return (term.dim() == 0 ? term.expand(cut_shape_) : rows_first(term)).contiguous();
}

void Parameter::forget_arrivals() { gathered_tap_.has_fired = stored_tap_.has_fired = false; }

void Parameter::tap(Tap Parameter::*tap, const at::Tensor& leaf, Source source) {
  internals::NodeRef node = internals::accumulator_of(leaf);
  if (node == (this->*tap).node) return;
  if (source == Source::Gathered) sink_.reset();
  internals::divert_gradient(*node, [weak = weak_from_this(), tap, source](const at::Tensor& gradient) {
    const auto self = weak.lock();
    if (!self) return false;
    self->gate_([&] { self->receive(source, gradient); });
    ((*self).*tap).has_fired = true;
    return true;
  });
  (this->*tap).node = std::move(node);
}

void Parameter::receive(Source source, const at::Tensor& gradient) {
  if (!gradient.defined()) return;
  const at::Tensor plain = stored_.is_wrapped ? unwrap_gradient_(gradient) : gradient;
  if (is_subclass(plain)) {
    throw Error("the gradient of '", name(), "' is a tensor subclass. Make its backward return a plain tensor.");
  }
  gradient_.add(source, plain);
}

}  // namespace isoshard
