#include "device/norm.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <mutex>

#include "device/bytes.h"
#include "device/fold.h"
#include "device/launcher.h"
#include "kernels/cpu/kernels.h"

namespace isoshard {
namespace {

cuda::Power kernel_power(double power) {
  return std::isinf(power) ? cuda::Power::Infinite : power == 2 ? cuda::Power::Two : cuda::Power::One;
}

cuda::Count* integers_in(const at::Tensor& tensor) { return static_cast<cuda::Count*>(tensor.mutable_data_ptr()); }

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

QueuedNorm norm_with_kernels(const at::Tensor& integers, const cuda::Norm::Head& head) {
  const at::Tensor result = allocate_bytes(sizeof(cuda::NormResult), integers.device());
  Launches<cuda::Norm> launches(integers.device(), head);
  launches.add(cuda::Norm::Row{integers_in(integers), static_cast<cuda::NormResult*>(result.mutable_data_ptr())}, 1);
  launches.launch();
  const auto field = [&](std::int64_t offset, at::ScalarType dtype) {
    return view_bytes(result, {offset, static_cast<std::int64_t>(c10::elementSize(dtype))}, dtype).squeeze().detach();
  };
  return {field(offsetof(cuda::NormResult, norm), at::kDouble), field(offsetof(cuda::NormResult, scale), at::kDouble),
          field(offsetof(cuda::NormResult, narrow_norm), at::kFloat)};
}

void scale_on_cpu(const at::Tensor& values, double factor) {
  if (suits_kernels(values)) {
    for_each_chunk(values.numel(), [&](std::int64_t first, std::size_t count) {
      kernels::fastest().scale(output_from(values, first), static_cast<float>(factor), count);
    });
    return;
  }
  const at::Tensor wide = values.to(widened(values.scalar_type())).mul_(factor);
  if (!wide.is_same(values)) values.copy_(wide);
}

void scale_with_operators(const std::vector<at::Tensor>& tensors, const at::Tensor& factor) {
  std::vector<at::Tensor> floats;
  for (const at::Tensor& values : tensors) {
    if (values.scalar_type() == at::kFloat && is_plain_on(factor.device(), values)) {
      floats.push_back(values);
      continue;
    }
    const at::Tensor wide = values.to(widened(values.scalar_type()));
    wide.mul_(fetched_to(values.device(), factor).to(c10::toRealValueType(wide.scalar_type())));
    if (!wide.is_same(values)) values.copy_(wide);
  }
  if (!floats.empty()) at::_foreach_mul_(floats, factor.to(at::kFloat));
}

}  // namespace

bool PowerSum::has_kernels() const { return power_ == 1 || power_ == 2 || std::isinf(power_); }

void PowerSum::add(const std::vector<at::Tensor>& tensors) {
  std::vector<at::Tensor> others;
  for (const at::Tensor& values : tensors) {
    if (values.numel() == 0) continue;
    has_kernels() && suits_kernels(values) ? add_on_threads(values) : others.push_back(values);
  }
  add_with_operators(add_on_accelerator(others));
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

std::vector<at::Tensor> PowerSum::add_on_accelerator(const std::vector<at::Tensor>& tensors) {
  if (tensors.empty() || !has_kernels()) return tensors;
  const c10::Device device = on_device().defined() ? on_device().device() : tensors.front().device();
  if (kernels_on(device) == nullptr) return tensors;
  if (std::isinf(power_) && !largest_on_device_.defined())
    note(at::zeros({1}, at::TensorOptions(at::kLong).device(device)));
  const at::Tensor& integers = std::isinf(power_) ? largest_on_device_ : sum_.integers_on(device);

  Launches<cuda::PowerSum> launches(device, {integers_in(integers), kernel_power(power_)});
  std::vector<at::Tensor> others;
  for (const at::Tensor& values : tensors) {
    if (!suits_kernels_on(device, values)) {
      others.push_back(values);
      continue;
    }
    const kernels::Input input = input_from(values, 0);
    launches.add(cuda::ValuesRow{{const_cast<void*>(input.data), input.format}, values.numel()},
                 cuda::blocks_for(values.numel(), cuda::PowerSum::kBlockElements));
  }
  launches.launch();
  return others;
}

void PowerSum::add_with_operators(const std::vector<at::Tensor>& tensors) {
  for_each_slice(tensors, [&](const at::Tensor& slice) {
    const at::Tensor magnitudes = slice.to(c10::promoteTypes(slice.scalar_type(), at::kDouble)).abs();
    if (!std::isinf(power_)) return sum_.add(std::vector{raised(magnitudes, power_)});
    note(magnitudes.max().reshape({1}).view(at::kLong).bitwise_and(INT64_MAX));
  });
}

void PowerSum::note(double magnitude) {
  if (std::isnan(magnitude) || magnitude > largest_) largest_ = magnitude;
}

void PowerSum::note(const at::Tensor& bits) {
  if (bits.is_cpu()) return note(std::bit_cast<double>(bits.item<std::int64_t>()));
  at::Tensor& largest = largest_on_device_;
  largest = largest.defined() ? largest.maximum(bits.to(largest.device())) : bits;
}

std::vector<std::int64_t> PowerSum::on_cpu() const {
  return std::isinf(power_) ? std::vector{std::bit_cast<std::int64_t>(std::abs(largest_))} : sum_.on_cpu().integers();
}

const at::Tensor& PowerSum::on_device() const { return std::isinf(power_) ? largest_on_device_ : sum_.on_device(); }

Counts PowerSum::counts(c10::Device device) const {
  if (!std::isinf(power_)) return sum_.counts(device);
  if (!on_device().defined() || on_device().device() == device) return {on_cpu(), on_device(), /*takes_maximum=*/true};
  return {{std::max(on_cpu().front(), on_device().item<std::int64_t>())}, {}, /*takes_maximum=*/true};
}

void PowerSum::add(const Counts& counts) {
  if (!counts.takes_maximum) return sum_.add(counts);
  note(std::bit_cast<double>(counts.on_cpu.front()));
  if (counts.on_device.defined()) note(counts.on_device);
}

QueuedNorm PowerSum::queue_norm(double max_norm) const {
  if (!on_device().defined()) {
    const double sum = sum_.on_cpu().value();
    const double norm = std::isinf(power_) ? largest_ : power_ == 2 ? std::sqrt(sum) : std::pow(sum, 1 / power_);
    const at::Tensor wide = at::scalar_tensor(norm, at::kDouble);
    return {wide, at::scalar_tensor(kernels::clipping_scale(max_norm, norm), at::kDouble), wide.to(at::kFloat)};
  }
  const std::vector<std::int64_t> from_cpu = on_cpu();
  at::Tensor integers = on_device();
  if (has_kernels() && kernels_on(integers.device()) != nullptr) {
    cuda::Norm::Head head{{}, max_norm, kernel_power(power_)};
    std::copy(from_cpu.begin(), from_cpu.end(), head.from_cpu);
    return norm_with_kernels(integers, head);
  }
  if (std::ranges::any_of(from_cpu, std::identity())) {
    const at::Tensor others = fetched_to(integers.device(), at::tensor(from_cpu, at::kLong));
    integers = std::isinf(power_) ? integers.maximum(others) : integers + others;
  }
  at::Tensor norm = std::isinf(power_) ? integers.view(at::kDouble).squeeze() : rounded_with_operators(integers);
  if (power_ != 1 && !std::isinf(power_)) norm = power_ == 2 ? norm.sqrt() : norm.pow(1 / power_);
  return {norm, at::full_like(norm, max_norm).div_(norm + 1e-6).clamp_max_(1), norm.to(at::kFloat)};
}

void scale_all(const std::vector<at::Tensor>& tensors, const at::Tensor& factor) {
  std::optional<double> on_cpu;
  Launches<cuda::Scale> launches(factor.device(), {factor.const_data_ptr<double>()});
  std::vector<at::Tensor> others;
  // Backwards: the last gradients are still in cache from the norm, and the optimizer will want the first ones next.
  for (auto values = tensors.rbegin(); values != tensors.rend(); ++values) {
    if (values->is_cpu()) {
      if (!on_cpu) on_cpu = factor.item<double>();
      if (*on_cpu != 1) scale_on_cpu(*values, *on_cpu);
    } else if (launches && suits_kernels_on(factor.device(), *values)) {
      launches.add(cuda::ValuesRow{output_from(*values, 0), values->numel()}, cuda::blocks_for(values->numel()));
    } else {
      others.push_back(*values);
    }
  }
  launches.launch();
  scale_with_operators(others, factor);
}

}  // namespace isoshard
