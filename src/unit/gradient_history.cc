#include "unit/gradient_history.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <cstring>

#include "device/fold.h"
#include "isoshard/error.h"

namespace isoshard {
namespace {

std::string bytes_of(const at::Tensor& tensor) {
  const at::Tensor dense = tensor.cpu().contiguous();
  return {static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()};
}

at::Tensor tensor_from(const std::string& bytes, at::IntArrayRef shape, at::ScalarType dtype) {
  at::Tensor tensor = at::empty(shape, at::TensorOptions(dtype));
  if (tensor.nbytes() != bytes.size()) throw Error("ranks disagree on a gradient's dtype. Use the same on every rank.");
  if (!bytes.empty()) std::memcpy(tensor.mutable_data_ptr(), bytes.data(), bytes.size());
  return tensor;
}

// Every rank has a loss of its own on the one replicated gradient, and each term went into that over `divisor`.
at::Tensor sum_over_ranks(const std::vector<std::string>& messages, const at::Tensor& own, double divisor) {
  at::Tensor sum = at::zeros(own.sizes(), at::TensorOptions(widened(own.scalar_type())));
  for (const std::string& message : messages) sum.add_(tensor_from(message, own.sizes(), own.scalar_type()));
  return sum.div_(divisor);
}

}  // namespace

void set_local_history(const at::Tensor& total, const at::Tensor& previous, std::vector<at::Tensor> terms) {
  terms.push_back(previous);
  internals::set_history(total, terms, [count = terms.size()](const at::Tensor& gradient) {
    return std::vector<at::Tensor>(count, gradient);
  });
}

void set_exchanged_history(const ParameterGroup& unit, const Parameter& parameter, const at::Tensor& total,
                           const at::Tensor& previous, std::vector<at::Tensor> terms) {
  const int first_owner = unit.rank() - unit.rank() % unit.owners();
  const auto for_terms = [share = unit.share(), name = parameter.name(), shape = parameter.cut_shape(),
                          dim = parameter.stored().shard_dim, is_replicated = unit.is_replicated(), first_owner,
                          owners = unit.owners(), divisor = unit.fold_rule().divisor](const at::Tensor& gradient) {
    if (at::GradMode::is_enabled() && gradient.requires_grad()) {
      throw Error("a backward through the .grad of '", name,
                  "' cannot itself use create_graph. For third derivatives, ",
                  "take the gradient with torch.autograd.grad.");
    }
    if (!is_replicated && gradient.dim() == 0) return gradient;
    const std::vector<std::string> messages = share("the backward through the gradient of '" + name + "'",
                                                    bytes_of(is_replicated ? gradient : gradient.movedim(dim, 0)));
    if (is_replicated) return sum_over_ranks(messages, gradient, divisor);
    // A loss on shards is one loss for all ranks. The next exchange divides what comes of it.
    std::string whole;
    for (int owner = 0; owner < owners; ++owner) whole += messages[first_owner + owner];
    return tensor_from(whole, shape, gradient.scalar_type()).movedim(0, dim);
  };
  const auto backward = [for_terms, count = terms.size(), device = unit.device(), shape = total.sizes().vec(),
                         options = total.options()](const at::Tensor& incoming) {
    const at::Tensor gradient = incoming.defined() ? incoming : at::zeros(shape, options);
    std::vector<at::Tensor> gradients(count, for_terms(gradient).to(device));
    gradients.push_back(gradient);
    return gradients;
  };
  terms.push_back(previous);
  internals::set_history(total, terms, backward);
}

}  // namespace isoshard
