#include "isoshard/adamw.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/view_as_real.h>

#include <array>
#include <cmath>

#include "device/fold.h"
#include "device/formats.h"
#include "isoshard/error.h"
#include "kernels/cpu/dispatch.h"

namespace isoshard {
namespace {

struct Factors {
  Factors(const AdamWOptions& options, double step)
      : gradient_scale(options.maximize ? -options.gradient_scale : options.gradient_scale),
        decay(1 - options.learning_rate * options.weight_decay),
        root_correction(1 / std::sqrt(1 - std::pow(options.beta2, step))),
        step_size(options.learning_rate / (1 - std::pow(options.beta1, step))) {}

  double gradient_scale;
  double decay;
  double root_correction;
  double step_size;
};

template <typename Tensors>
auto arrays_of(Tensors& t) {
  return std::array{&t.parameter, &t.gradient, &t.mean, &t.mean_square, &t.largest_mean_square};
}

void validate(const AdamWTensors& tensors) {
  for (const at::Tensor* array : arrays_of(tensors)) {
    if (!array->defined()) continue;
    if (array->layout() != at::kStrided) throw Error("AdamW does not support sparse gradients. Use SparseAdam.");
    if (array->sizes() != tensors.parameter.sizes() || array->device() != tensors.parameter.device()) {
      throw Error("AdamW has a gradient or state of shape ", array->sizes(), " on ", array->device(),
                  " for a parameter of shape ", tensors.parameter.sizes(), " on ", tensors.parameter.device(),
                  ". To change the number of ranks, use isoshard.save and isoshard.load.");
    }
  }
}

double count_step(const at::Tensor& step) {
  if (step.is_cpu() && step.scalar_type() == at::kFloat) return ++*step.mutable_data_ptr<float>();
  return step.add_(1).item<double>();
}

void update_with_kernels(const AdamWTensors& t, const AdamWOptions& options, const Factors& factors) {
  for_each_chunk(t.parameter.numel(), [&](std::int64_t first, std::size_t count) {
    const bool amsgrad = t.largest_mean_square.defined();
    kernels::fastest().adam(
        {.parameter = output_from(t.parameter, first),
         .gradient = input_from(t.gradient, first),
         .mean = output_from(t.mean, first),
         .mean_square = output_from(t.mean_square, first),
         .largest_mean_square = amsgrad ? output_from(t.largest_mean_square, first) : kernels::Output{},
         .gradient_scale = static_cast<float>(factors.gradient_scale),
         .decay = static_cast<float>(factors.decay),
         .one_minus_beta1 = static_cast<float>(1 - options.beta1),
         .beta2 = static_cast<float>(options.beta2),
         .one_minus_beta2 = static_cast<float>(1 - options.beta2),
         .root_correction = static_cast<float>(factors.root_correction),
         .epsilon = static_cast<float>(options.epsilon),
         .step_size = static_cast<float>(factors.step_size)},
        count);
  });
  t.parameter.unsafeGetTensorImpl()->bump_version();
}

// One operator for each rounding: fused ones, such as `addcmul`, may round differently at the end of a tensor.
void update_with_operators(const AdamWTensors& t, const AdamWOptions& options, const Factors& factors) {
  const at::ScalarType wide = widened(t.parameter.scalar_type());
  const at::Tensor gradient = (t.gradient.to(wide) * factors.gradient_scale).to(t.gradient.scalar_type()).to(wide);
  const at::Tensor mean = t.mean.to(wide) + (gradient - t.mean.to(wide)) * (1 - options.beta1);
  at::Tensor square = t.mean_square.to(wide) * options.beta2 + gradient * (1 - options.beta2) * gradient;
  t.mean.copy_(mean);
  t.mean_square.copy_(square);
  if (t.largest_mean_square.defined()) {
    square = square.maximum(t.largest_mean_square.to(wide));
    t.largest_mean_square.copy_(square);
  }
  const at::Tensor denominator = square.sqrt() * factors.root_correction + options.epsilon;
  t.parameter.copy_(t.parameter.to(wide) * factors.decay - mean * factors.step_size / denominator);
}

void update(AdamWTensors tensors, const AdamWOptions& options) {
  const Factors factors(options, count_step(tensors.step));
  bool has_kernel = true;
  for (at::Tensor* array : arrays_of(tensors)) {
    if (!array->defined()) continue;
    if (array->is_complex()) *array = at::view_as_real(*array);
    has_kernel = has_kernel && array->is_cpu() && has_format(array->scalar_type()) && !is_subclass(*array);
  }
  if (!has_kernel) return update_with_operators(tensors, options, factors);

  // A channels-last replica must get the same bits as its contiguous shards would.
  AdamWTensors dense = tensors;
  for (at::Tensor* array : arrays_of(dense)) {
    if (array->defined()) *array = array->contiguous();
  }
  update_with_kernels(dense, options, factors);
  const auto originals = arrays_of(tensors);
  const auto copies = arrays_of(dense);
  for (std::size_t index = 0; index < originals.size(); ++index) {
    if (!copies.at(index)->is_same(*originals.at(index))) originals.at(index)->copy_(*copies.at(index));
  }
}

}  // namespace

void adamw_step(const std::vector<AdamWTensors>& tensors, const AdamWOptions& options) {
  const at::NoGradGuard no_grad;
  for (const AdamWTensors& one : tensors) validate(one);
  for (const AdamWTensors& one : tensors) update(one, options);
}

}  // namespace isoshard
