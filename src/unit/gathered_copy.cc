#include "unit/gathered_copy.h"

#include <utility>

#include "device/formats.h"
#include "isoshard/error.h"
#include "isoshard/precision.h"

namespace isoshard {
namespace {

bool is_same_view(const at::Tensor& a, const at::Tensor& b) {
  return a.is_alias_of(b) && a.storage_offset() == b.storage_offset() && a.dtype() == b.dtype() &&
         a.sizes() == b.sizes() && a.strides() == b.strides();
}

}  // namespace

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

void GatheredCopy::detach(bool keeps_size, const std::string& error_message) {
  // An array cannot be told that its memory is gone. It keeps the storage, and the copy goes on with a new one.
  if (internals::is_exported(values_)) {
    point_at(internals::make_unbacked(values_.sizes(), values_.strides(), values_.options()));
  }
  internals::detach_memory(values_, keeps_size, error_message);
}

Write GatheredCopy::take_write(const std::string& name) {
  const bool was_replaced = !is_subclass(leaf_) && !is_same_view(leaf_, values_);
  if (was_replaced) {
    const at::Tensor replacement = leaf_.variable_data();
    point_at(values_);
    if (replacement.sizes() != values_.sizes() || replacement.scalar_type() != values_.scalar_type()) {
      throw Error("'", name, "' was changed in place while it was gathered, from ", dtype_name(values_.scalar_type()),
                  values_.sizes(), " to ", dtype_name(replacement.scalar_type()), replacement.sizes(),
                  ", and the change is lost. Change its shape or dtype outside the forward, after calling reshard().");
    }
    values_.copy_(replacement.is_alias_of(values_) ? replacement.clone() : replacement);
  }
  const std::int64_t writes = count_writes();
  if (std::exchange(writes_seen_, writes) != writes || was_replaced) return Write::Certain;
  return internals::is_exported(values_) ? Write::Possible : Write::None;
}

}  // namespace isoshard
