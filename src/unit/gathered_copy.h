// The tensor that a forward computes with in place of a stored parameter. It stays one tensor as its memory comes and
// goes, and it notices writes.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "autograd/torch_internals.h"
#include "autograd/write_mirror.h"

namespace isoshard {

struct Write {
  enum class Kind : std::uint8_t {
    None,
    Hidden,   // No counter has moved, and the values have changed.
    Counted,  // An in-place operator has run, though it may have changed no value.
  };
  Kind kind = Kind::None;
  // The result in the stored dtype, if a mirror has repeated all that was written. Only this rank's rows count.
  at::Tensor twin;
};

class GatheredCopy {
 public:
  GatheredCopy(at::IntArrayRef shape, at::IntArrayRef strides, at::TensorOptions options);

  // What the store receives, and the leaf that it makes of that.
  const at::Tensor& tensor() const { return given_; }
  void set_leaf(at::Tensor leaf) { leaf_ = std::move(leaf); }

  // The engine's own alias, since a user can point the others' `.data` elsewhere.
  const at::Tensor& values() const { return values_; }

  void attach(const at::Tensor& memory);
  // Reading it then throws `error_message`.
  void detach(bool keeps_size, const std::string& error_message);

  // Until `detach` or `stop_mirroring`.
  void mirror_writes(std::function<at::Tensor()> make_twin);
  void stop_mirroring() { mirror_.reset(); }

  // Since the last call, or since `attach`. If its `.data` was replaced, the new values are copied in.
  Write take_write(const std::string& name);

  // A graph that saved the copy before this call refuses to run.
  void invalidate_graphs() const { leaf_.unsafeGetTensorImpl()->bump_version(); }

 private:
  std::int64_t count_writes() const;
  void point_at(const at::Tensor& values);

  at::Tensor given_;
  at::Tensor values_;
  at::Tensor leaf_;
  std::int64_t writes_seen_ = 0;
  std::optional<WriteMirror> mirror_;
};

}  // namespace isoshard
