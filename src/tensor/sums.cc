#include "tensor/sums.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/zeros.h>

#include <array>
#include <cmath>
#include <mutex>

#include "kernels/dispatch.h"
#include "tensor/formats.h"

namespace isoshard {
namespace {

// Bounds the fp64 temporaries of the operator path, and keeps each of its integer bins below 2^53.
constexpr std::int64_t kSlice = 1 << 22;

// Sorts significands into one bin for each sign and exponent. Integer additions are exact in any order, so this
// gives the same result on a GPU, and only the bins cross to the host.
void add_doubles(kernels::ExactSum& sum, const at::Tensor& doubles) {
  constexpr std::int64_t kBins = 1 << 12;
  constexpr int kLowBits = 26;
  const at::Tensor bits = doubles.contiguous().view(at::kLong);
  const at::Tensor bin = bits.bitwise_right_shift(52).bitwise_and_(kBins - 1);
  const at::Tensor leading_one = bin.bitwise_and(0x7ff).ne(0).to(at::kLong).bitwise_left_shift_(52);
  const at::Tensor significand = bits.bitwise_and((std::int64_t{1} << 52) - 1).bitwise_or_(leading_one);
  const at::Tensor bins = at::zeros({2, kBins}, bits.options());
  bins[0].index_add_(0, bin, significand.bitwise_and((1 << kLowBits) - 1));
  bins[1].index_add_(0, bin, significand.bitwise_right_shift(kLowBits));

  const at::Tensor host = bins.cpu();
  const auto* counts = host.const_data_ptr<std::int64_t>();
  for (std::int64_t index = 0; index < 2 * kBins; ++index) {
    const int exponent = static_cast<int>(index & 0x7ff);
    if (counts[index] == 0) continue;
    if (exponent == 0x7ff) {
      sum.add(doubles.masked_select(doubles.isfinite().logical_not()).sum().item<double>());
      continue;
    }
    const int shift = std::max(exponent, 1) - 1075 + (index >= kBins ? kLowBits : 0);
    sum.add(std::ldexp(static_cast<double>((index & 0x800) != 0 ? -counts[index] : counts[index]), shift));
  }
}

// Products, where they will do, because a vectorised `pow` may round differently at the end of a tensor.
at::Tensor raised(const at::Tensor& magnitudes, double power) {
  if (power == std::floor(power) && power <= 8) {
    at::Tensor product = magnitudes;
    for (int factors = 1; factors < power; ++factors) product = product * magnitudes;
    return product;
  }
  if (!magnitudes.is_cpu()) return magnitudes.pow(power);
  at::Tensor powers = magnitudes.clone();
  auto* data = powers.mutable_data_ptr<double>();
  for (std::int64_t index = 0; index < powers.numel(); ++index) data[index] = std::pow(data[index], power);
  return powers;
}

}  // namespace

void add_elements(kernels::ExactSum& sum, const at::Tensor& values) {
  for (const at::Tensor& slice : values.flatten().split(kSlice)) add_doubles(sum, slice.to(at::kDouble));
}

void PowerSum::add(const at::Tensor& values) {
  if (values.numel() == 0) return;
  if (!suits_kernels(values) || (power_ != 1 && power_ != 2 && !std::isinf(power_))) return add_with_operators(values);
  if (at::get_num_threads() == 1) return add_with_kernels(values, 0, values.numel());
  std::mutex mutex;
  for_each_chunk(values.numel(), [&](std::int64_t first, std::size_t count) {
    PowerSum part(power_);
    part.add_with_kernels(values, first, first + static_cast<std::int64_t>(count));
    const std::lock_guard lock(mutex);
    add(part);
  });
}

void PowerSum::add(const PowerSum& other) {
  sum_.add(other.sum_);
  note(other.largest_);
}

double PowerSum::norm() const {
  if (std::isinf(power_)) return largest_;
  return power_ == 2 ? std::sqrt(sum_.value()) : std::pow(sum_.value(), 1 / power_);
}

void PowerSum::add_with_kernels(const at::Tensor& values, std::int64_t first, std::int64_t end) {
  const kernels::Kernels& kernels = kernels::fastest();
  for (; first < end; first += kernels::kBlock) {
    const auto count = std::min<std::size_t>(kernels::kBlock, end - first);
    const kernels::BlockSum block = kernels.sum_block(input_from(values, first), count, power_ == 2);
    note(block.largest);
    for (const double part : block.parts) sum_.add(part);
    if (block.is_exact) continue;
    std::array<float, kernels::kBlock> floats{};
    kernels.cast(input_from(values, first), {floats.data()}, count);
    for (const double x : floats) sum_.add(power_ == 2 ? x * x : std::abs(x));
  }
}

void PowerSum::add_with_operators(const at::Tensor& values) {
  for (const at::Tensor& slice : values.flatten().split(kSlice)) {
    const at::Tensor magnitudes = slice.to(c10::promoteTypes(slice.scalar_type(), at::kDouble)).abs();
    if (std::isinf(power_)) {
      note(magnitudes.max().item<double>());
    } else {
      add_doubles(sum_, raised(magnitudes, power_));
    }
  }
}

void PowerSum::note(double magnitude) {
  if (std::isnan(magnitude) || magnitude > largest_) largest_ = magnitude;
}

}  // namespace isoshard
