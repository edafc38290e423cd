// What has passed through an engine, as one rank sees it.
#pragma once

#include <cstdint>

namespace isoshard {

struct Traffic {
  std::int64_t rounds = 0;     // Times that all ranks have conferred on the control channel.
  std::int64_t transfers = 0;  // Collectives that carry tensors.
  // Counted once for each rank that gets them, in shared memory too.
  std::int64_t gather_bytes = 0;
  std::int64_t exchange_bytes = 0;
  // On the CPU. A GPU's wait for a transfer is not seen.
  double seconds_waiting = 0;
  // In shared memory, this is for the whole host.
  std::int64_t peak_buffer_bytes = 0;
  // That this rank has sent in those rounds.
  std::int64_t control_messages = 0;
  std::int64_t control_bytes = 0;
};

}  // namespace isoshard
