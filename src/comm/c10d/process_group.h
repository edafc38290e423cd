// The few c10d calls that isoshard makes. Their names differ between torch releases, and only this file knows.
//
// What they rely on, in NCCL's and Gloo's process groups alike:
//   - Buffers are flat, contiguous bytes, but for fp32, fp64 and int64 in reductions. Both back ends have those dtypes.
//   - Split sizes must add up to the buffer's size, and may be zero. Counts and offsets are 64 bits wide.
//   - Without `asyncOp`, NCCL queues a collective on the current stream, holds none of its tensors, and gives no
//   `Work`.
//   - On an accelerator, `wait()` with a timeout would block the CPU, so it gets none.
#pragma once

#include <memory>
#include <string>

#include "comm/collectives.h"
#include "comm/roll_call.h"
#include "isoshard/process_group.h"

namespace isoshard::c10d_calls {

int rank(const c10d::ProcessGroup& group);
int ranks(const c10d::ProcessGroup& group);
// Torch's back end for dry runs, which has no peers.
bool is_fake(c10d::ProcessGroup& group);
// Gloo on the CPU, as it is by default. A user who has chosen its transport may want TLS, or InfiniBand, and a
// subclass of the group may do anything.
bool is_plain_gloo(c10d::ProcessGroup& group);

std::shared_ptr<Collectives> collectives_of(const ProcessGroups& groups, const Settings& settings);

// Every rank's record, end to end, for before there is a control channel. All have one size, and end in a zero byte.
std::string gather_records(const ProcessGroups& groups, const Settings& settings, const std::string& record);

// Empty if the group has no store. It does not keep the store alive.
AddToCounter counters_of(c10d::ProcessGroup& group);

}  // namespace isoshard::c10d_calls
