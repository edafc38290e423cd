// How an engine reaches the other ranks.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

namespace isoshard {

enum class TransportKind : std::uint8_t {
  Auto,          // Shared memory if every rank can use it, and otherwise the process group.
  SharedMemory,  // CPU ranks on one host.
  ProcessGroup,
};

// For ranks that have no process group with a timeout of its own.
inline constexpr std::chrono::minutes kDefaultTimeout{30};

struct Settings {
  TransportKind transport = TransportKind::Auto;

  // How long a rank waits for the others. Unset, it is the process group's timeout.
  std::optional<std::chrono::milliseconds> timeout;

  // Fills shared memory with NaN once every rank has released it, so that a late reader shows. Slow.
  bool poison_released_memory = false;

  // Called now and then while this rank waits on the CPU. It may throw to end the wait.
  std::function<void()> check_interrupt;

  // The back end sums gradients by its own reduce-scatter, in fp32. That opts out of the fixed order.
  bool native_reduction = false;

  // Divides every size at which the engine changes its ways, so that a tiny model takes a large one's paths. It is for
  // tests, and changes no result.
  std::int64_t threshold_divisor = 1;

  // On an accelerator, transfers keep their buffers, and so their addresses, as they always do on the CPU. That memory
  // is then not free for activations.
  bool keep_device_buffers = false;

  // Ranks that give the same name are joined by fast links. If it is empty, those on one machine and network are.
  std::string host;

  // Reads ISOSHARD_TRANSPORT, ISOSHARD_TIMEOUT, ISOSHARD_REDUCTION, ISOSHARD_KEEP_BUFFERS, ISOSHARD_HOST,
  // ISOSHARD_POISON and ISOSHARD_SHRINK.
  static Settings from_environment();
};

}  // namespace isoshard
