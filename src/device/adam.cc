#include "device/adam.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/view_as_real.h>

#include <array>
#include <cmath>
#include <unordered_map>

#include "device/bytes.h"
#include "device/launcher.h"
#include "isoshard/adamw.h"
#include "isoshard/error.h"
#include "kernels/cpu/kernels.h"

namespace isoshard {
namespace {

template <typename Tensors>
auto arrays_of(Tensors& t) {
  return std::array{&t.parameter, &t.gradient, &t.mean, &t.mean_square, &t.largest_mean_square};
}

double signed_scale(const AdamWOptions& options) {
  return options.maximize ? -options.gradient_scale : options.gradient_scale;
}

kernels::AdamFactors factors_for(const AdamWOptions& options, double step) {
  const AdamSchedule schedule(options, step);
  return {.gradient_scale = static_cast<float>(signed_scale(options)),
          .decay = static_cast<float>(schedule.decay),
          .one_minus_beta1 = static_cast<float>(1 - options.beta1),
          .beta2 = static_cast<float>(options.beta2),
          .one_minus_beta2 = static_cast<float>(1 - options.beta2),
          .root_correction = static_cast<float>(schedule.root_correction),
          .epsilon = static_cast<float>(options.epsilon),
          .step_size = static_cast<float>(schedule.step_size)};
}

// Reads those options that lie in tensors, and that these parameters' update needs on the CPU.
AdamWOptions options_for(const std::vector<AdamWTensors>& tensors, AdamWOptions options) {
  const c10::Device device = tensors.front().parameter.device();
  const auto is_usable = [&](const at::Tensor& scalar) { return !device.is_cpu() && scalar.device() == device; };
  if (at::Tensor& scale = options.further_scale; scale.defined() && !is_usable(scale)) {
    options.gradient_scale *= std::exchange(scale, {}).item<double>();
  }
  const bool counts_on_device = std::ranges::all_of(tensors, [&](const AdamWTensors& t) { return is_usable(t.step); });
  if (at::Tensor& rate = options.learning_rate_tensor; rate.defined() && !(is_usable(rate) && counts_on_device)) {
    options.learning_rate = std::exchange(rate, {}).item<double>();
  }
  return options;
}

// Contiguous copies of a parameter's tensors, if need be. A channels-last replica must get the same bits as its
// contiguous shards would.
class DenseTensors {
 public:
  explicit DenseTensors(const AdamWTensors& tensors) : given_(tensors), dense_(tensors) {
    for (at::Tensor* array : arrays_of(dense_)) {
      if (array->defined()) *array = array->contiguous();
    }
  }

  const AdamWTensors& tensors() const { return dense_; }

  void finish_update() const {
    dense_.parameter.unsafeGetTensorImpl()->bump_version();
    const auto originals = arrays_of(given_);
    const auto copies = arrays_of(dense_);
    for (std::size_t index = 0; index < originals.size(); ++index) {
      if (!copies.at(index)->is_same(*originals.at(index))) originals.at(index)->copy_(*copies.at(index));
    }
  }

 private:
  AdamWTensors given_;
  AdamWTensors dense_;
};

bool has_formats(const AdamWTensors& tensors) {
  const auto arrays = arrays_of(tensors);
  return std::ranges::all_of(arrays, [](const at::Tensor* array) {
    return !array->defined() || (has_format(array->scalar_type()) && !is_subclass(*array));
  });
}

void update_on_cpu(const AdamWTensors& tensors, const AdamWOptions& options) {
  const kernels::AdamFactors factors = factors_for(options, count_step(tensors.step));
  const DenseTensors dense(tensors);
  const AdamWTensors& t = dense.tensors();
  for_each_chunk(t.parameter.numel(), [&](std::int64_t first, std::size_t count) {
    const bool amsgrad = t.largest_mean_square.defined();
    kernels::fastest().adam(
        {.parameter = output_from(t.parameter, first),
         .gradient = input_from(t.gradient, first),
         .mean = output_from(t.mean, first),
         .mean_square = output_from(t.mean_square, first),
         .largest_mean_square = amsgrad ? output_from(t.largest_mean_square, first) : kernels::Output{},
         .factors = factors},
        count);
  });
  dense.finish_update();
}

bool suits_accelerator(const AdamWTensors& t, const AdamWOptions& options) {
  const at::Tensor& rate = options.learning_rate_tensor;
  const bool can_count = t.step.is_cpu() || (t.step.device() == t.parameter.device() && t.step.dtype() == at::kFloat);
  return has_formats(t) && can_count &&
         (!rate.defined() || rate.dtype() == at::kFloat || rate.dtype() == at::kDouble) &&
         t.mean.dtype() == t.mean_square.dtype() &&
         (!t.largest_mean_square.defined() || t.largest_mean_square.dtype() == t.mean.dtype());
}

// Returns each parameter's `cuda::StepFactors`.
at::Tensor count_steps_on_accelerator(const std::vector<AdamWTensors>& tensors, const AdamWOptions& options) {
  const c10::Device device = tensors.front().step.device();
  const at::Tensor& rate = options.learning_rate_tensor;
  at::Tensor factors = allocate_bytes(std::ssize(tensors) * sizeof(cuda::StepFactors), device);
  Launches<cuda::CountStep> launches(
      device, {options.learning_rate, rate.defined() ? rate.const_data_ptr() : nullptr,
               rate.defined() && rate.dtype() == at::kDouble, options.beta1, options.beta2, options.weight_decay});
  auto* next = static_cast<cuda::StepFactors*>(factors.mutable_data_ptr());
  for (const AdamWTensors& t : tensors) launches.add(cuda::CountStep::Row{t.step.mutable_data_ptr<float>(), next++}, 1);
  launches.launch();
  return factors;
}

// Their step counts are all on the CPU, or all on the accelerator.
void update_on_accelerator(const std::vector<AdamWTensors>& tensors, const AdamWOptions& options) {
  if (tensors.empty()) return;
  const at::Tensor counted =
      tensors.front().step.is_cpu() ? at::Tensor() : count_steps_on_accelerator(tensors, options);
  Launches<cuda::Adam> launches(
      tensors.front().parameter.device(),
      {factors_for(options, 1), signed_scale(options),
       options.further_scale.defined() ? options.further_scale.const_data_ptr<double>() : nullptr,
       counted.defined() ? static_cast<const cuda::StepFactors*>(counted.const_data_ptr()) : nullptr});
  const std::vector<DenseTensors> all(tensors.begin(), tensors.end());
  for (int number = 0; const DenseTensors& dense : all) {
    const AdamWTensors& t = dense.tensors();
    const kernels::AdamFactors own =
        counted.defined() ? kernels::AdamFactors{} : factors_for(options, count_step(t.step));
    launches.add(cuda::Adam::Row{t.parameter.mutable_data_ptr(), t.gradient.const_data_ptr(), t.mean.mutable_data_ptr(),
                                 t.mean_square.mutable_data_ptr(),
                                 t.largest_mean_square.defined() ? t.largest_mean_square.mutable_data_ptr() : nullptr,
                                 t.parameter.numel(), own.root_correction, own.step_size, number++,
                                 format_of(t.parameter.scalar_type()), format_of(t.gradient.scalar_type()),
                                 format_of(t.mean.scalar_type())},
                 cuda::blocks_for(t.parameter.numel()));
  }
  launches.launch();
  for (const DenseTensors& dense : all) dense.finish_update();
}

bool share_operators(const AdamWTensors& a, const AdamWTensors& b) {
  const auto kind = [](const AdamWTensors& t) {
    return std::tuple(t.parameter.scalar_type(), t.largest_mean_square.defined(), t.step.device());
  };
  const auto is_plain = [](const AdamWTensors& t) { return !is_subclass(t.parameter) && !is_subclass(t.gradient); };
  if (a.parameter.is_cpu() || kind(a) != kind(b) || !is_plain(a) || !is_plain(b)) return false;
  return a.step.device() == a.parameter.device() || (a.step.is_cpu() && a.step.item<double>() == b.step.item<double>());
}

void update_in_batches(const std::vector<AdamWTensors>& tensors, const AdamWOptions& options) {
  // Each element of a batch needs about seven temporaries.
  constexpr std::int64_t kMostElements = 1 << 22;
  for (auto first = tensors.begin(), end = first; first != tensors.end(); first = end) {
    std::int64_t elements = (end++)->parameter.numel();
    while (end != tensors.end() && share_operators(*first, *end) &&
           (elements += end->parameter.numel()) <= kMostElements)
      ++end;
    update_with_operators({first, end}, options);
  }
}

void update_on_one_device(const std::vector<AdamWTensors>& tensors, const AdamWOptions& options) {
  const c10::Device device = tensors.front().parameter.device();
  const bool has_kernels = kernels_on(device) != nullptr;
  std::vector<AdamWTensors> counted_on_cpu;
  std::vector<AdamWTensors> counted_on_device;
  std::vector<AdamWTensors> others;
  for (const AdamWTensors& t : tensors) {
    if (device.is_cpu() && has_formats(t)) {
      update_on_cpu(t, options);
    } else if (has_kernels && suits_accelerator(t, options)) {
      (t.step.is_cpu() ? counted_on_cpu : counted_on_device).push_back(t);
    } else {
      others.push_back(t);
    }
  }
  update_on_accelerator(counted_on_cpu, options);
  update_on_accelerator(counted_on_device, options);
  update_in_batches(others, options);
}

void validate(const AdamWTensors& t) {
  for (const at::Tensor* array : arrays_of(t)) {
    if (!array->defined()) continue;
    if (array->layout() != at::kStrided) throw Error("AdamW does not support sparse gradients. Use SparseAdam.");
    if (array->sizes() != t.parameter.sizes() || array->device() != t.parameter.device()) {
      throw Error("AdamW has a gradient or state of shape ", array->sizes(), " on ", array->device(),
                  " for a parameter of shape ", t.parameter.sizes(), " on ", t.parameter.device(),
                  ". To change the number of ranks, use isoshard.save and isoshard.load.");
    }
  }
  if (t.step.numel() != 1) throw Error("AdamW has a step count of shape ", t.step.sizes(), ". Give it one number.");
}

void validate(const AdamWOptions& options) {
  const at::Tensor& scale = options.further_scale;
  if (scale.defined() && (scale.dim() != 0 || scale.scalar_type() != at::kDouble)) {
    throw Error("AdamW's further_scale must be an fp64 scalar. Pass the one that `queue_clipping` gave.");
  }
  if (const at::Tensor& rate = options.learning_rate_tensor; rate.defined() && rate.numel() != 1) {
    throw Error("AdamW's learning rate has shape ", rate.sizes(), ". Give it one number.");
  }
}

}  // namespace

AdamSchedule::AdamSchedule(const AdamWOptions& options, double step)
    : decay(1 - options.learning_rate * options.weight_decay),
      root_correction(1 / std::sqrt(1 - std::pow(options.beta2, step))),
      step_size(options.learning_rate / (1 - std::pow(options.beta1, step))) {}

double count_step(const at::Tensor& step) {
  if (step.is_cpu() && step.scalar_type() == at::kFloat) return ++*step.mutable_data_ptr<float>();
  return step.add_(1).item<double>();
}

void adamw_step(const std::vector<AdamWTensors>& tensors, const AdamWOptions& options) {
  const at::NoGradGuard no_grad;
  validate(options);
  std::unordered_map<c10::Device, std::vector<AdamWTensors>> by_device;
  for (const AdamWTensors& given : tensors) {
    validate(given);
    for (at::Tensor* array : arrays_of(by_device[given.parameter.device()].emplace_back(given))) {
      if (array->defined() && array->is_complex()) *array = at::view_as_real(*array);
    }
  }
  for (const auto& [device, there] : by_device) update_on_one_device(there, options_for(there, options));
}

}  // namespace isoshard
