#include "device/sums.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include <cmath>

namespace isoshard {
namespace {

using kernels::kDigitBits;
using kernels::kDigitMask;
using kernels::kDigits;

at::Tensor moved_up(const at::Tensor& digits, std::int64_t places) {
  return at::constant_pad_nd(digits, {places, -places});
}

// One step of carrying, for all digits at once.
at::Tensor carried(const at::Tensor& digits) {
  return digits.bitwise_and(kDigitMask) + moved_up(digits.bitwise_right_shift(kDigitBits), 1);
}

// Each significand spans three digits. The terms are dealt among many copies of the sum, so that few meet in one
// counter: a GPU adds those one after another.
at::Tensor integers_of(const at::Tensor& doubles) {
  constexpr std::int64_t kTermsInCopy = 256;
  const at::Tensor bits = doubles.nan_to_num(0, 0, 0).view(at::kLong);
  const at::Tensor position = (bits.bitwise_right_shift(52).bitwise_and_(0x7ff) - 1).clamp_min_(0);
  const at::Tensor significand = bits.bitwise_and(INT64_MAX) - position.bitwise_left_shift(52);
  const at::Tensor shift = position.bitwise_and(kDigitBits - 1);
  const at::Tensor low = significand.bitwise_and(kDigitMask).bitwise_left_shift_(shift);
  const at::Tensor high =
      significand.bitwise_right_shift(kDigitBits).bitwise_left_shift_(shift) + low.bitwise_right_shift(kDigitBits);
  const at::Tensor parts =
      at::stack({low.bitwise_and(kDigitMask), high.bitwise_and(kDigitMask), high.bitwise_right_shift(kDigitBits)}, 1);

  const std::int64_t copies = doubles.numel() / kTermsInCopy + 1;
  const at::Tensor places =
      at::arange(doubles.numel(), bits.options()).remainder_(copies).mul_(kDigits) + position.bitwise_right_shift(5);
  const at::Tensor columns = at::zeros({copies * kDigits, 3}, bits.options())
                                 .index_add_(0, places, parts.mul_(bits.sign().unsqueeze(1)))
                                 .view({copies, kDigits, 3})
                                 .sum(0);
  const at::Tensor digits =
      columns.select(1, 0) + moved_up(columns.select(1, 1), 1) + moved_up(columns.select(1, 2), 2);
  // NaN is neither below the one infinity nor above the other.
  const at::Tensor is_ordinary = at::stack({(doubles < INFINITY).all(), (doubles > -INFINITY).all()});
  return at::cat({carried(digits), is_ordinary.logical_not().to(at::kLong)});
}

kernels::ExactSum read_sum(const at::Tensor& integers) {
  const at::Tensor copy = integers.cpu();
  const auto* first = copy.const_data_ptr<std::int64_t>();
  return kernels::ExactSum::from_integers({first, first + copy.numel()});
}

// After two steps no digit is over 2^32. One that is passes its carry on through every full digit above it.
at::Tensor fully_carried(const at::Tensor& given, const at::Tensor& places) {
  const at::Tensor digits = carried(carried(given));
  const at::Tensor last_not_full = std::get<0>((places * (digits != kDigitMask)).cummax(0));
  return (digits + moved_up(digits.bitwise_right_shift(kDigitBits).index_select(0, last_not_full), 1))
      .bitwise_and_(kDigitMask);
}

at::Tensor two_to_the(const at::Tensor& exponent) {
  return (exponent + 1023).bitwise_left_shift_(52).view(at::kDouble);
}

}  // namespace

void for_each_slice(const std::vector<at::Tensor>& tensors, const std::function<void(const at::Tensor&)>& body) {
  // Each element of a slice needs over a hundred bytes of temporaries.
  constexpr std::int64_t kSlice = 1 << 20;
  std::vector<at::Tensor> parts;
  std::int64_t room = kSlice;
  const auto finish = [&] {
    if (!parts.empty()) body(parts.size() == 1 ? parts.front() : at::cat(parts));
    parts.clear();
    room = kSlice;
  };
  for (const at::Tensor& tensor : tensors) {
    if (tensor.numel() == 0) continue;
    for (const at::Tensor& part : tensor.flatten().split(kSlice)) {
      const bool is_unlike = !parts.empty() && (part.dtype() != parts[0].dtype() || part.device() != parts[0].device());
      if (is_unlike || part.numel() > room) finish();
      room -= parts.emplace_back(part).numel();
    }
  }
  finish();
}

void TensorSum::add(const std::vector<at::Tensor>& tensors) {
  for_each_slice(tensors, [&](const at::Tensor& slice) {
    const at::Tensor doubles = slice.to(at::kDouble).contiguous();
    if (!doubles.is_cpu()) return add_integers(integers_of(doubles));
    for (const double term : c10::ArrayRef(doubles.const_data_ptr<double>(), doubles.numel())) on_cpu_.add(term);
  });
}

void TensorSum::add_integers(const at::Tensor& integers) {
  if (integers.is_cpu()) return on_cpu_.add(read_sum(integers));
  on_device_ = on_device_.defined() ? on_device_ + integers.to(on_device_.device()) : integers;
}

const at::Tensor& TensorSum::integers_on(c10::Device device) {
  if (!on_device_.defined())
    on_device_ = at::zeros({kernels::kSumIntegers}, at::TensorOptions(at::kLong).device(device));
  return on_device_;
}

Counts TensorSum::counts(c10::Device device) const {
  if (on_device_.defined() && on_device_.device() == device) return {on_cpu_.integers(), on_device_};
  return {total().integers()};
}

void TensorSum::add(const Counts& counts) {
  on_cpu_.add(kernels::ExactSum::from_integers(counts.on_cpu));
  if (counts.on_device.defined()) add_integers(counts.on_device);
}

kernels::ExactSum TensorSum::total() const {
  kernels::ExactSum sum = on_cpu_;
  if (on_device_.defined()) sum.add(read_sum(on_device_));
  return sum;
}

// It follows `rounded_sum` in kernels/cuda/norm.h.
at::Tensor rounded_with_operators(const at::Tensor& integers) {
  const at::Tensor places = at::arange(kDigits, integers.options());
  const at::Tensor digits = fully_carried(integers.narrow(0, 0, kDigits), places);
  const at::Tensor lowest = (places * (digits != 0)).max().clamp_min(2) - 2;
  const std::vector<at::Tensor> top = digits.index_select(0, lowest + places.narrow(0, 0, 3)).unbind();
  const at::Tensor has_more = ((digits != 0) & (places < lowest)).any();
  const at::Tensor high = (top[2].bitwise_left_shift(16) + top[1].bitwise_right_shift(16)).to(at::kDouble);
  const at::Tensor low = (top[1].bitwise_and(0xffff).bitwise_left_shift(kDigitBits) + top[0]).to(at::kDouble);
  const at::Tensor half_exponent = two_to_the(lowest * (kDigitBits / 2) + kernels::kLowestExponent / 2);
  const at::Tensor sum = (high * 0x1p48 + (low + has_more.to(at::kDouble) * 0.5)) * half_exponent * half_exponent;
  return sum.masked_fill(integers[kernels::kInfiniteUp] > 0, INFINITY)
      .masked_fill(integers[kernels::kInfiniteDown] > 0, NAN);
}

}  // namespace isoshard
