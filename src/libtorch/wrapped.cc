#include "isoshard/wrapped.h"

#include "isoshard/error.h"
#include "libtorch/registry.h"

namespace isoshard {
namespace {

at::Tensor cast_floats(const at::Tensor& tensor, std::optional<at::ScalarType> dtype) {
  return dtype && tensor.is_floating_point() ? tensor.to(*dtype) : tensor;
}

}  // namespace

Wrapper::Wrapper(const std::shared_ptr<Module>& module, std::shared_ptr<ModuleUnit> unit)
    : Module("isoshard::Wrapped"), unit_(std::move(unit)) {
  register_module(kWrappedName, module);
}

const Unit& Wrapper::unit() const { return unit_->unit; }

void Wrapper::enter() const {
  const std::shared_ptr<Registry> registry = unit_->registry.lock();
  if (!registry) {
    throw Error("unit '", unit().name(), "' ran after its Job was destroyed. Declare the Job before the model.");
  }
  if (!unit_->has_run) registry->require_overrides_to_match(*unit_);
  unit_->has_run = true;
  if (unit_->strategy == Strategy::Replicate && at::GradMode::is_enabled()) {
    unit_->copy_buffers_from_first_rank(registry->engine);
  }
  unit().before_forward();
}

std::vector<at::Tensor> Wrapper::leave(std::vector<at::Tensor> outputs) const {
  outputs = unit().after_forward(std::move(outputs));
  for (at::Tensor& output : outputs) output = cast_floats(output, unit_->options.output_dtype);
  return outputs;
}

at::Tensor Wrapper::cast_tensor(const at::Tensor& tensor) const {
  return unit_->options.cast_forward_inputs ? cast_floats(tensor, unit_->options.precision.param_dtype) : tensor;
}

}  // namespace isoshard
