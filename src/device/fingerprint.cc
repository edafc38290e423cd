#include "isoshard/fingerprint.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "device/bytes.h"
#include "kernels/cpu/dispatch.h"

namespace isoshard {
namespace {

// Integer sums wrap around, so their order does not matter.
std::uint64_t fingerprint_with_operators(const at::Tensor& dense) {
  constexpr std::int64_t kWordsAtOnce = 1 << 22;
  constexpr std::int64_t kOdd = 0x1e3779b97f4a7c15;
  const at::Tensor words = view_flat(dense, dense.element_size() % 2 == 0 ? at::kShort : at::kByte);
  const at::Tensor sum = at::zeros({}, dense.options().dtype(at::kLong));
  for (std::int64_t first = 0; first < words.numel(); first += kWordsAtOnce) {
    const std::int64_t end = std::min(words.numel(), first + kWordsAtOnce);
    const at::Tensor mixed = at::arange(first, end, sum.options()).mul_(1 << 16).add_(words.slice(0, first, end));
    mixed.mul_(kOdd);
    mixed.bitwise_xor_(mixed.bitwise_right_shift(29)).mul_(kOdd);
    sum.add_(mixed.sum());
  }
  return sum.item<std::int64_t>();
}

}  // namespace

std::uint64_t fingerprint_of(const at::Tensor& tensor) {
  const at::Tensor dense = tensor.is_contiguous() ? tensor : tensor.variable_data().contiguous();
  if (!dense.is_cpu()) return fingerprint_with_operators(dense);
  return kernels::fastest().fingerprint(dense.const_data_ptr(), dense.nbytes());
}

}  // namespace isoshard
