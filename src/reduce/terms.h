// Brings each owner the terms that it must fold.
#pragma once

#include <functional>
#include <vector>

#include "comm/communicator.h"
#include "reduce/ready_gradients.h"
#include "unit/parameter_group.h"

namespace isoshard {

// By parameter, the flat pieces that this rank must fold, in rank order.
using Terms = std::vector<std::vector<at::Tensor>>;

// Calling it waits, as a `Transfer` does.
using ArrivingTerms = std::function<Terms()>;

// Both are collective, and take this rank's gradients by parameter.

// Every rank of this replica sends its slices as they are. With `copies_own`, `gradients` are not read after the call.
ArrivingTerms send_terms(const GroupRef& unit, const std::vector<at::Tensor>& gradients,
                         const std::vector<ReadyGradients>& offers, Communicator& transport, bool copies_own);

// The back end adds over all ranks in an order of its own, which leaves one term for each parameter that `is_used`.
ArrivingTerms sum_natively(const ParameterGroup& unit, const std::vector<at::Tensor>& gradients,
                           const std::vector<bool>& is_used, Communicator& transport);

}  // namespace isoshard
