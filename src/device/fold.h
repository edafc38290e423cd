// The cast and the ordered fold on tensors: our own kernels where they apply, and otherwise (fp64, complex numbers,
// other accelerators) ATen operators that do the same arithmetic.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <vector>

#include "layout/layout.h"

namespace isoshard {

// `to` is contiguous, and has as many elements as `from`.
void cast_into(const at::Tensor& from, const at::Tensor& to);

struct Cast {
  at::Tensor from;
  at::Tensor to;
};

// A whole unit's, each as `cast_into`.
void cast_all(const std::vector<Cast>& casts);

// Sets `is_equal`, a bool on the accelerator, to false if `cast_all` would change a value. The CPU does not wait.
void compare_casts(const std::vector<Cast>& casts, const at::Tensor& is_equal);

// Copies between the CPU and a device that do not wait for pinned memory. The CPU must wait for a `Fence` before it
// touches that memory again.
at::Tensor fetched_to(c10::Device device, const at::Tensor& tensor);
void queue_copy(const at::Tensor& from, const at::Tensor& to);

// fp32, or the dtype itself if that is wider.
at::ScalarType widened(at::ScalarType dtype);

struct FoldRule {
  double divisor = 1;
  std::optional<at::ScalarType> reduce_dtype;
  bool divides_each_term = false;  // As in a tree, and not their sum.
};

// Terms of a fold that lie alike in consecutive ranks' parcels, or just one.
class TermRun {
 public:
  // A contiguous tensor.
  TermRun(at::Tensor term)  // NOLINT(google-explicit-constructor)
      : memory_(std::move(term)),
        dtype_(memory_.scalar_type()),
        piece_{0, static_cast<std::int64_t>(memory_.nbytes())} {}

  // `piece` of each of the parcels that begin at `(*starts)[first]` and the `count - 1` places after it.
  TermRun(at::Tensor parcels, std::shared_ptr<const std::vector<std::int64_t>> starts, int first, int count,
          ByteRange piece, at::ScalarType dtype)
      : memory_(std::move(parcels)),
        dtype_(dtype),
        piece_(piece),
        starts_(std::move(starts)),
        first_(first),
        count_(count) {}

  int count() const { return count_; }
  at::ScalarType dtype() const { return dtype_; }
  std::int64_t elements() const { return piece_.size / static_cast<std::int64_t>(c10::elementSize(dtype_)); }
  at::Tensor term(int index) const;
  // The tensor that a run of one term was made from, in its own shape.
  const at::Tensor& tensor() const { return memory_; }
  TermRun slice(int first, int count) const { return {memory_, starts_, first_ + first, count, piece_, dtype_}; }

  // With no tensor made for it.
  const char* address_of(int index) const;
  c10::Device device() const { return memory_.device(); }
  // The bytes from each term to the next. Senders whose parcels are alike lie at even steps.
  std::int64_t stride() const { return count_ > 1 ? range_of(1).offset - range_of(0).offset : 0; }
  bool is_evenly_spaced() const { return range_of(count_ - 1).offset == range_of(0).offset + (count_ - 1) * stride(); }

  // If `next` is the following piece of the same parcels, this grows to cover it, and returns true.
  bool absorb(const TermRun& next);

 private:
  ByteRange range_of(int index) const {
    return {piece_.offset + (starts_ ? (*starts_)[first_ + index] : 0), piece_.size};
  }

  at::Tensor memory_;
  at::ScalarType dtype_;
  ByteRange piece_;
  std::shared_ptr<const std::vector<std::int64_t>> starts_;
  int first_ = 0;
  int count_ = 1;
};

// Rules 2 to 4 of docs/numerics.md, for one parameter. There is at least one term. `total` is flat and contiguous, and
// `previous` is undefined or the gradient that is already there, which may be `total` itself.
struct FoldJob {
  std::vector<TermRun> terms;
  at::Tensor previous;
  at::Tensor total;
};

// A whole unit's.
void fold_all(const std::vector<FoldJob>& jobs, const FoldRule& rule);

}  // namespace isoshard
