// The few c10d calls that isoshard makes. Their names differ between torch releases, and only this file knows.
#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "isoshard/process_group.h"

namespace isoshard::c10d_calls {

using Timeout = std::optional<std::chrono::milliseconds>;

// Waits for the collective, or on a GPU makes the current stream wait. Throws `TransportFailure`.
using Completion = std::function<void()>;

int rank(const c10d::ProcessGroup& group);
int ranks(const c10d::ProcessGroup& group);

Completion all_gather(c10d::ProcessGroup& group, at::Tensor output, at::Tensor input, Timeout timeout);

// A plain sum: no back end is asked to scale.
Completion reduce_scatter(c10d::ProcessGroup& group, at::Tensor output, at::Tensor input, Timeout timeout);

Completion all_to_all(c10d::ProcessGroup& group, at::Tensor output, std::vector<std::int64_t> output_sizes,
                      at::Tensor input, std::vector<std::int64_t> input_sizes, Timeout timeout);

}  // namespace isoshard::c10d_calls
