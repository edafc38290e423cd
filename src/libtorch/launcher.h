// Reads what torchrun, mpirun and srun tell a process about its job.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace isoshard {

struct Launch {
  int rank = 0;
  int ranks = 1;
  bool is_on_one_host = false;
  std::string address;  // Of rank 0.
  std::uint16_t port = 0;
  bool launcher_has_store = false;
};

// Unset for a process that runs alone.
std::optional<Launch> launch_from_environment();

}  // namespace isoshard
