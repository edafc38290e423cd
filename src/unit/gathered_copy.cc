#include "unit/gathered_copy.h"

#include <utility>

#include "device/bytes.h"
#include "device/formats.h"
#include "isoshard/error.h"
#include "isoshard/precision.h"

namespace isoshard {

GatheredCopy::GatheredCopy(at::IntArrayRef shape, at::IntArrayRef strides, at::TensorOptions options)
    : given_(internals::make_unbacked(shape, strides, options)), values_(given_.variable_data()) {}

std::int64_t GatheredCopy::count_writes() const {
  return internals::count_writes(given_) + (leaf_.is_same(given_) ? 0 : leaf_._version());
}

void GatheredCopy::point_at(const at::Tensor& values) {
  values_ = values;
  given_.set_data(values);
  if (!is_subclass(leaf_)) leaf_.set_data(values);
}

void GatheredCopy::attach(const at::Tensor& memory) {
  internals::attach_memory(values_, memory);
  writes_seen_ = count_writes();
}

void GatheredCopy::mirror_writes(std::function<at::Tensor()> make_twin) {
  mirror_.emplace(values_, std::move(make_twin), [this] { return count_writes(); });
}

void GatheredCopy::detach(bool keeps_size, const std::string& error_message) {
  stop_mirroring();
  // An array cannot be told that its memory is gone. It keeps the storage, and the copy goes on with a new one.
  if (internals::is_exported(values_)) {
    point_at(internals::make_unbacked(values_.sizes(), values_.strides(), values_.options()));
  }
  internals::detach_memory(values_, keeps_size, error_message);
}

Write GatheredCopy::take_write(const std::string& name) {
  const bool was_replaced = !is_subclass(leaf_) && !is_same_view(leaf_, values_);
  bool has_same_bits = false;
  if (was_replaced) {
    const at::Tensor replacement = leaf_.variable_data();
    point_at(values_);
    if (replacement.sizes() != values_.sizes() || replacement.scalar_type() != values_.scalar_type()) {
      throw Error("'", name, "' was changed in place while it was gathered, from ", dtype_name(values_.scalar_type()),
                  values_.sizes(), " to ", dtype_name(replacement.scalar_type()), replacement.sizes(),
                  ", and the change is lost. Change its shape or dtype outside the forward, after calling reshard().");
    }
    has_same_bits = bits_of(replacement.to(values_.device())).equal(bits_of(values_));
    if (!has_same_bits) values_.copy_(replacement.is_alias_of(values_) ? replacement.clone() : replacement);
  }
  const std::int64_t earlier = std::exchange(writes_seen_, count_writes());
  const std::int64_t writes = writes_seen_ - earlier;
  const auto [twin, mirrored, missed_any] = mirror_ ? mirror_->take() : WriteMirror::Result();
  // An RNN's `flatten_parameters` moves a weight with one `set_`. Assigning to `.data` would move no counter.
  const bool has_only_moved = has_same_bits && writes == 1;
  if (!twin.defined() && (has_only_moved || (writes == 0 && !was_replaced))) return {};
  return {Write::Kind::Counted, writes == mirrored && !missed_any && !was_replaced ? twin : at::Tensor()};
}

}  // namespace isoshard
