#include "isoshard/optimizer.h"

#include "isoshard/adamw.h"

namespace isoshard {

at::Tensor AdamW::step(LossClosure closure) {
  at::Tensor loss;
  if (closure) {
    const at::AutoGradMode with_gradients(true);
    loss = closure();
  }
  const at::NoGradGuard no_grad;
  for (torch::optim::OptimizerParamGroup& group : param_groups_) {
    const auto& options = dynamic_cast<const torch::optim::AdamWOptions&>(group.options());
    std::vector<AdamWTensors> tensors;
    std::vector<torch::optim::AdamWParamState*> states;
    for (const at::Tensor& parameter : group.params()) {
      if (!parameter.grad().defined()) continue;
      auto& slot = state_[parameter.unsafeGetTensorImpl()];
      if (!slot) slot = std::make_unique<torch::optim::AdamWParamState>();
      auto& state = *states.emplace_back(&dynamic_cast<torch::optim::AdamWParamState&>(*slot));
      if (!state.exp_avg().defined()) state.exp_avg(at::zeros_like(parameter)).exp_avg_sq(at::zeros_like(parameter));
      if (options.amsgrad() && !state.max_exp_avg_sq().defined()) state.max_exp_avg_sq(at::zeros_like(parameter));
      tensors.push_back({parameter, parameter.grad(), at::scalar_tensor(state.step(), at::kLong), state.exp_avg(),
                         state.exp_avg_sq(), options.amsgrad() ? state.max_exp_avg_sq() : at::Tensor()});
    }
    const auto [beta1, beta2] = options.betas();
    adamw_step(tensors, {options.lr(), beta1, beta2, options.eps(), options.weight_decay()});
    for (torch::optim::AdamWParamState* state : states) state->step(state->step() + 1);
  }
  return loss;
}

}  // namespace isoshard
