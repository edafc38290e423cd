// Makes `.grad` differentiable after a backward with `create_graph`.
//
// `.grad` is the earlier `.grad` plus all ranks' terms, and each rank has the graph of its own terms alone. So a
// backward through it gives those the gradient with respect to the whole of `.grad`, which the ranks put together.
#pragma once

#include <vector>

#include "unit/parameter_group.h"

namespace isoshard {

// For a `total` that is `previous`, which may be undefined, plus this rank's `terms` alone.
void set_local_history(const at::Tensor& total, const at::Tensor& previous, std::vector<at::Tensor> terms);

// For this rank's part of an exchanged gradient. A backward through it is collective.
void set_exchanged_history(const ParameterGroup& unit, const Parameter& parameter, const at::Tensor& total,
                           const at::Tensor& previous, std::vector<at::Tensor> terms);

}  // namespace isoshard
