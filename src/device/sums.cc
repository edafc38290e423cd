#include "device/sums.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>

#include <array>
#include <bit>
#include <cmath>
#include <mutex>
#include <unordered_map>

#include "device/formats.h"
#include "kernels/cpu/dispatch.h"

namespace isoshard {
namespace {

// Bounds the fp64 temporaries of the operator path.
constexpr std::int64_t kSlice = 1 << 22;

constexpr int kNanBin = 1 << 12;
constexpr int kInfinite = 0x7ff;
constexpr int kLowBits = 26;

// Row 0 has the significands' low bits, and row 1 the rest.
void sort_into(at::Tensor& bins, const at::Tensor& doubles) {
  const at::Tensor bits = doubles.contiguous().view(at::kLong);
  const at::Tensor bin = bits.bitwise_right_shift(52).bitwise_and_(kNanBin - 1);
  const at::Tensor leading_one = bin.bitwise_and(kInfinite).ne(0).to(at::kLong).bitwise_left_shift_(52);
  const at::Tensor significand = bits.bitwise_and((std::int64_t{1} << 52) - 1).bitwise_or_(leading_one);
  bin.masked_fill_(doubles.isnan(), kNanBin);
  if (!bins.defined()) bins = at::zeros({2, kNanBin + 1}, bits.options());
  bins[0].index_add_(0, bin, significand.bitwise_and((1 << kLowBits) - 1));
  bins[1].index_add_(0, bin, significand.bitwise_right_shift(kLowBits));
}

// Four rows: the low 32 bits of both, and then the high ones. Those of all ranks can be added without overflow.
at::Tensor in_halves(const at::Tensor& bins) {
  return at::cat({bins.bitwise_and(0xffffffffLL), bins.bitwise_right_shift(32)}).flatten();
}

void add_bin(kernels::ExactSum& sum, int bin, std::int64_t count, int shift) {
  if (count == 0) return;
  if (bin == kNanBin) return sum.add(NAN);
  const double sign = bin > kInfinite ? -1 : 1;
  if ((bin & kInfinite) == kInfinite) return sum.add(sign * INFINITY);
  shift += std::max(bin & kInfinite, 1) - 1075;
  // A double holds it exactly, on up to 2^21 ranks.
  sum.add(std::ldexp(sign * static_cast<double>(count), shift));
}

void add_halves(kernels::ExactSum& sum, const at::Tensor& halves) {
  const at::Tensor host = halves.cpu();
  const auto* count = host.const_data_ptr<std::int64_t>();
  for (const int shift : {0, kLowBits, 32, 32 + kLowBits}) {
    for (int bin = 0; bin <= kNanBin; ++bin) add_bin(sum, bin, *count++, shift);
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

void TensorSum::add(const std::vector<at::Tensor>& tensors) {
  for (const at::Tensor& values : tensors) {
    for (const at::Tensor& slice : values.flatten().split(kSlice))
      sort_into(bins_[slice.device()], slice.to(at::kDouble));
  }
}

Counts TensorSum::counts(c10::Device device) const {
  TensorSum rest = *this;
  const auto staying = rest.bins_.extract(device.is_cpu() ? c10::Device(c10::kMeta) : device);
  return {rest.total().integers(), staying ? in_halves(staying.mapped()) : at::Tensor()};
}

void TensorSum::add(const Counts& counts) {
  on_host_.add(kernels::ExactSum::from_integers(counts.on_host));
  if (counts.on_device.defined()) add_halves(on_host_, counts.on_device);
}

kernels::ExactSum TensorSum::total() const {
  kernels::ExactSum sum = on_host_;
  for (const auto& [device, bins] : bins_) add_halves(sum, in_halves(bins));
  return sum;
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
    sum_.add(part.sum_.total());
    note(part.largest_);
  });
}

// Doubles that are not negative are in the order of their bits, with NaN last.
Counts PowerSum::counts(c10::Device device) const {
  if (!std::isinf(power_)) return sum_.counts(device);
  PowerSum rest = *this;
  const auto staying = rest.largest_on_.extract(device.is_cpu() ? c10::Device(c10::kMeta) : device);
  return {{std::bit_cast<std::int64_t>(std::abs(rest.norm()))},
          staying ? staying.mapped().reshape({1}).view(at::kLong).bitwise_and(INT64_MAX) : at::Tensor(),
          /*takes_maximum=*/true};
}

void PowerSum::add(const Counts& counts) {
  if (!counts.takes_maximum) return sum_.add(counts);
  note(std::bit_cast<double>(counts.on_host.front()));
  if (counts.on_device.defined()) note(std::bit_cast<double>(counts.on_device.item<std::int64_t>()));
}

double PowerSum::norm() const {
  if (!std::isinf(power_)) {
    const double sum = sum_.total().value();
    return power_ == 2 ? std::sqrt(sum) : std::pow(sum, 1 / power_);
  }
  PowerSum all = *this;
  for (const auto& [device, magnitude] : largest_on_) all.note(magnitude.item<double>());
  return all.largest_;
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
  for (const at::Tensor& values : tensors) {
    for (const at::Tensor& slice : values.flatten().split(kSlice)) {
      const at::Tensor magnitudes = slice.to(c10::promoteTypes(slice.scalar_type(), at::kDouble)).abs();
      if (std::isinf(power_)) {
        at::Tensor& so_far = largest_on_[slice.device()];
        so_far = so_far.defined() ? so_far.maximum(magnitudes.max()) : magnitudes.max();
      } else {
        sum_.add(std::vector{raised(magnitudes, power_)});
      }
    }
  }
}

void PowerSum::note(double magnitude) {
  if (std::isnan(magnitude) || magnitude > largest_) largest_ = magnitude;
}

}  // namespace isoshard
