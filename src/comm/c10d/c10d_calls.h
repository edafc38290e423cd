// The few c10d calls that isoshard makes. Their names differ between torch releases, and only this file knows.
//
// What they rely on, in NCCL's and Gloo's process groups alike:
//   - Buffers are flat, contiguous bytes, but for fp32 and fp64 in `reduce_scatter`. Both back ends have those dtypes.
//   - Split sizes must add up to the buffer's size, and may be zero. Counts and offsets are 64 bits wide.
//   - A collective starts after the work that is queued on the current stream, and holds its tensors while it runs.
//   - NCCL's `wait()` only makes the current stream wait. Given a timeout it would block the host, so it gets none.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "isoshard/process_group.h"
#include "isoshard/settings.h"

namespace isoshard::c10d_calls {

// Waits for the collective, or on a GPU makes the current stream wait. Throws `CommunicationFailure`.
// Dropping it gives a collective on the CPU a moment to end, so that none is left running as the process exits.
using Completion = std::function<void()>;

int rank(const c10d::ProcessGroup& group);
int ranks(const c10d::ProcessGroup& group);

Completion all_gather(c10d::ProcessGroup& group, at::Tensor output, at::Tensor input, const Settings& settings);

// A plain sum: no back end is asked to scale.
Completion reduce_scatter(c10d::ProcessGroup& group, at::Tensor output, at::Tensor input, const Settings& settings);

// With no sizes, the parts are equal.
Completion all_to_all(c10d::ProcessGroup& group, at::Tensor output, std::vector<std::int64_t> output_sizes,
                      at::Tensor input, std::vector<std::int64_t> input_sizes, const Settings& settings);

// Adds to a counter in the group's store, and returns the sum. It does not keep the store alive.
using AddToCounter = std::function<std::int64_t(const std::string& key, std::int64_t amount)>;
AddToCounter counters_of(c10d::ProcessGroup& group);

// Closes a Gloo group's connections, which ends every wait on them, here and on the other ranks. Returns the ranks
// whose connections were closed already. It does nothing to another back end.
std::vector<int> hang_up(c10d::ProcessGroup& group) noexcept;

}  // namespace isoshard::c10d_calls
