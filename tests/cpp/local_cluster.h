// Many ranks as threads of one process, for tests. They run the real scheduler, rounds and reductions.
//
// A transfer reads its senders' buffers as late as it may: when it is waited for.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>

#include "comm/network.h"

namespace isoshard {

class LocalCluster {
 public:
  struct Options {
    int ranks = 1;
    int ranks_per_host = 8;
    // Before a message or a collective, a rank sometimes sleeps for up to this long, as the seed says.
    std::chrono::microseconds longest_delay{0};
    std::uint32_t seed = 0;
    Settings settings;
  };

  explicit LocalCluster(Options options);

  // Call it once for each rank.
  std::unique_ptr<Network> connect(int rank) const;

  // The most ranks that any collective so far has had.
  int widest_collective() const;
  // That all ranks have sent in all-to-alls, which is how CPU ranks gather too.
  std::int64_t bytes_between_hosts() const;

  class Hub;

 private:
  Options options_;
  std::shared_ptr<Hub> hub_;
};

}  // namespace isoshard
