#include "device/sums.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/zeros.h>

#include <array>
#include <cmath>
#include <mutex>
#include <unordered_map>

#include "device/formats.h"
#include "kernels/dispatch.h"

namespace isoshard {
namespace {

// Bounds the fp64 temporaries of the operator path.
constexpr std::int64_t kSlice = 1 << 22;

// Sorts significands into one bin for each sign and exponent. Integer additions are exact in any order, so this
// gives the same result on a GPU, and the host waits once, for the bins. They hold 2^36 elements.
class Bins {
 public:
  void add(const at::Tensor& doubles) {
    const at::Tensor bits = doubles.contiguous().view(at::kLong);
    const at::Tensor bin = bits.bitwise_right_shift(52).bitwise_and_(kNanBin - 1);
    const at::Tensor leading_one = bin.bitwise_and(kInfinite).ne(0).to(at::kLong).bitwise_left_shift_(52);
    const at::Tensor significand = bits.bitwise_and((std::int64_t{1} << 52) - 1).bitwise_or_(leading_one);
    bin.masked_fill_(doubles.isnan(), kNanBin);
    at::Tensor& bins = by_device_[bits.device()];
    if (!bins.defined()) bins = at::zeros({2, kNanBin + 1}, bits.options());
    bins[0].index_add_(0, bin, significand.bitwise_and((1 << kLowBits) - 1));
    bins[1].index_add_(0, bin, significand.bitwise_right_shift(kLowBits));
  }

  void add_to(kernels::ExactSum& sum) const {
    for (const auto& [device, bins] : by_device_) {
      const at::Tensor host = bins.cpu();
      const auto* counts = host.const_data_ptr<std::int64_t>();
      for (int bin = 0; bin <= kNanBin; ++bin) {
        add_bin(sum, bin, counts[bin], 0);
        add_bin(sum, bin, counts[kNanBin + 1 + bin], kLowBits);
      }
    }
  }

 private:
  static constexpr int kNanBin = 1 << 12;
  static constexpr int kInfinite = 0x7ff;
  static constexpr int kLowBits = 26;

  static void add_bin(kernels::ExactSum& sum, int bin, std::int64_t count, int shift) {
    if (count == 0) return;
    if (bin == kNanBin) return sum.add(NAN);
    const double sign = bin > kInfinite ? -1 : 1;
    if ((bin & kInfinite) == kInfinite) return sum.add(sign * INFINITY);
    shift += std::max(bin & kInfinite, 1) - 1075;
    // In halves, which a double holds exactly.
    sum.add(std::ldexp(sign * static_cast<double>(count & 0xffffffff), shift));
    sum.add(std::ldexp(sign * static_cast<double>(count >> 32), shift + 32));
  }

  std::unordered_map<c10::Device, at::Tensor> by_device_;
};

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

void add_elements(kernels::ExactSum& sum, const std::vector<at::Tensor>& tensors) {
  Bins bins;
  for (const at::Tensor& values : tensors) {
    for (const at::Tensor& slice : values.flatten().split(kSlice)) bins.add(slice.to(at::kDouble));
  }
  bins.add_to(sum);
}

void PowerSum::add(const std::vector<at::Tensor>& tensors) {
  const bool has_kernel = power_ == 1 || power_ == 2 || std::isinf(power_);
  std::vector<at::Tensor> others;
  for (const at::Tensor& values : tensors) {
    if (values.numel() == 0) continue;
    has_kernel&& suits_kernels(values) ? add_on_threads(values) : others.push_back(values);
  }
  add_with_operators(others);
}

void PowerSum::add_on_threads(const at::Tensor& values) {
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

void PowerSum::add_with_operators(const std::vector<at::Tensor>& tensors) {
  Bins bins;
  std::unordered_map<c10::Device, at::Tensor> largest;
  for (const at::Tensor& values : tensors) {
    for (const at::Tensor& slice : values.flatten().split(kSlice)) {
      const at::Tensor magnitudes = slice.to(c10::promoteTypes(slice.scalar_type(), at::kDouble)).abs();
      if (std::isinf(power_)) {
        at::Tensor& so_far = largest[slice.device()];
        so_far = so_far.defined() ? so_far.maximum(magnitudes.max()) : magnitudes.max();
      } else {
        bins.add(raised(magnitudes, power_));
      }
    }
  }
  bins.add_to(sum_);
  for (const auto& [device, magnitude] : largest) note(magnitude.item<double>());
}

void PowerSum::note(double magnitude) {
  if (std::isnan(magnitude) || magnitude > largest_) largest_ = magnitude;
}

}  // namespace isoshard
