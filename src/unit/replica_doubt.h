// Replicas stay alike through an optimizer's step. Any other change to a group's stored values puts that in doubt,
// until the ranks have compared them.
#pragma once

#include <bit>
#include <cstdint>
#include <optional>
#include <utility>

namespace isoshard {

class ReplicaDoubt {
 public:
  // `changes` is the group's count. A sharded group's first gather compares its replicas in any case.
  void note_changes(std::int64_t changes, bool are_from_step, bool is_sharded) {
    const std::int64_t earlier = std::exchange(changes_seen_, changes).value_or(is_sharded ? changes : -1);
    if (earlier != changes && !are_from_step) raise();
  }
  void raise() { is_raised_ = true; }
  void settle() { is_raised_ = false; }

  // Where comparing makes the CPU wait, a script that writes in every step is checked ever later.
  bool is_due(bool cpu_waits) { return is_raised_ && (!cpu_waits || std::has_single_bit(++forwards_in_doubt_)); }

 private:
  std::optional<std::int64_t> changes_seen_;
  bool is_raised_ = false;
  std::uint64_t forwards_in_doubt_ = 0;
};

}  // namespace isoshard
