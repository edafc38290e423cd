// One operator for each rounding: fused ones, such as `addcmul`, may round differently at the end of a tensor.
#include <ATen/TensorOperators.h>
#include <ATen/core/functional.h>
#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/_foreach_div.h>
#include <ATen/ops/_foreach_maximum.h>
#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/_foreach_sqrt.h>
#include <ATen/ops/_foreach_sub.h>
#include <ATen/ops/full.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/pow.h>
#include <ATen/ops/stack.h>

#include "device/adam.h"
#include "device/fold.h"

namespace isoshard {
namespace {

// A number, or scalars on the device: one for all tensors, or one for each.
struct Factor {
  double number = 1;
  std::vector<at::Tensor> scalars;
};

// Tensors that each operation serves with one `foreach` call. One alone gets the plain operator, which is all that a
// tensor subclass may have.
class Several {
 public:
  explicit Several(std::vector<at::Tensor> tensors) : all_(std::move(tensors)) {}

  Several operator+(const Several& b) const {
    return is_one() ? of(all_[0] + b.all_[0]) : Several(at::_foreach_add(all_, b.all_));
  }
  Several operator-(const Several& b) const {
    return is_one() ? of(all_[0] - b.all_[0]) : Several(at::_foreach_sub(all_, b.all_));
  }
  Several operator*(const Several& b) const {
    return is_one() ? of(all_[0] * b.all_[0]) : Several(at::_foreach_mul(all_, b.all_));
  }
  Several operator/(const Several& b) const {
    return is_one() ? of(all_[0] / b.all_[0]) : Several(at::_foreach_div(all_, b.all_));
  }
  Several operator+(double b) const { return is_one() ? of(all_[0] + b) : Several(at::_foreach_add(all_, b)); }
  Several operator*(double b) const { return is_one() ? of(all_[0] * b) : Several(at::_foreach_mul(all_, b)); }
  Several operator*(const Factor& b) const {
    if (b.scalars.empty()) return *this * b.number;
    return b.scalars.size() == all_.size() ? *this * Several(b.scalars) : Several(at::_foreach_mul(all_, b.scalars[0]));
  }
  Several sqrt() const { return is_one() ? of(all_[0].sqrt()) : Several(at::_foreach_sqrt(all_)); }
  Several maximum(const Several& b) const {
    return is_one() ? of(all_[0].maximum(b.all_[0])) : Several(at::_foreach_maximum(all_, b.all_));
  }

  Several to(at::ScalarType dtype) const {
    Several cast = *this;
    for (at::Tensor& tensor : cast.all_) tensor = tensor.to(dtype);
    return cast;
  }
  Several rounded_like(const Several& stored) const {
    Several rounded = *this;
    for (std::size_t index = 0; index < all_.size(); ++index) {
      rounded.all_[index] = all_[index].to(stored.all_[index].scalar_type()).to(all_[index].scalar_type());
    }
    return rounded;
  }
  void assign(const Several& values) const {
    is_one() ? static_cast<void>(all_[0].copy_(values.all_[0])) : at::_foreach_copy_(all_, values.all_);
  }

 private:
  static Several of(at::Tensor tensor) { return Several({std::move(tensor)}); }
  bool is_one() const { return all_.size() == 1; }

  std::vector<at::Tensor> all_;
};

std::vector<at::Tensor> column_of(const std::vector<AdamWTensors>& rows, at::Tensor AdamWTensors::*member) {
  return c10::fmap(rows, [&](const AdamWTensors& row) { return row.*member; });
}

struct ScheduleFactors {
  Factor decay;
  Factor root_correction;
  Factor step_size;
};

ScheduleFactors count_steps(const std::vector<at::Tensor>& counts, const AdamWOptions& options, c10::Device device,
                            at::ScalarType wide) {
  if (counts.front().device() != device || device.is_cpu()) {
    double step = 0;
    for (const at::Tensor& count : counts) step = count_step(count);
    const AdamSchedule schedule(options, step);
    return {{schedule.decay}, {schedule.root_correction}, {schedule.step_size}};
  }
  at::_foreach_add_(counts, 1);
  const at::Tensor steps = at::stack(counts).to(at::kDouble).flatten();
  const at::Tensor rate = options.learning_rate_tensor.defined()
                              ? fetched_to(device, options.learning_rate_tensor).to(at::kDouble).reshape({})
                              : at::full({}, options.learning_rate, steps.options());
  const at::Tensor one = at::ones_like(rate);
  return {{.scalars = {(one - rate * options.weight_decay).to(wide)}},
          {.scalars = (one / (one - at::pow(options.beta2, steps)).sqrt()).to(wide).unbind()},
          {.scalars = (rate / (one - at::pow(options.beta1, steps))).to(wide).unbind()}};
}

}  // namespace

void update_with_operators(const std::vector<AdamWTensors>& tensors, const AdamWOptions& options) {
  const c10::Device device = tensors.front().parameter.device();
  const at::ScalarType wide = widened(tensors.front().parameter.scalar_type());
  const auto stored = [&](at::Tensor AdamWTensors::*member) { return Several(column_of(tensors, member)); };
  const ScheduleFactors schedule = count_steps(column_of(tensors, &AdamWTensors::step), options, device, wide);
  Factor scale{options.maximize ? -options.gradient_scale : options.gradient_scale};
  if (options.further_scale.defined())
    scale.scalars = {(fetched_to(device, options.further_scale) * scale.number).to(wide)};

  const Several gradients = stored(&AdamWTensors::gradient);
  const Several gradient = (gradients.to(wide) * scale).rounded_like(gradients);
  const Several means = stored(&AdamWTensors::mean);
  const Several squares = stored(&AdamWTensors::mean_square);
  const Several mean = means.to(wide) + (gradient - means.to(wide)) * (1 - options.beta1);
  Several square = squares.to(wide) * options.beta2 + gradient * (1 - options.beta2) * gradient;
  means.assign(mean);
  squares.assign(square);
  if (tensors.front().largest_mean_square.defined()) {
    const Several largest = stored(&AdamWTensors::largest_mean_square);
    square = square.maximum(largest.to(wide));
    largest.assign(square);
  }
  const Several denominator = square.sqrt() * schedule.root_correction + options.epsilon;
  const Several parameters = stored(&AdamWTensors::parameter);
  parameters.assign(parameters.to(wide) * schedule.decay - mean * schedule.step_size / denominator);
}

}  // namespace isoshard
