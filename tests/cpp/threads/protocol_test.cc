// The shared-memory protocol between threads, under ThreadSanitizer.
#include <gtest/gtest.h>

#include <thread>

#include "../buffer_stress.h"
#include "comm/shm/shm_communicator.h"

namespace isoshard {
namespace {

// Without poison, whose extra barrier would hide a missing one.
TEST(SharedMemoryProtocol, HasNoRaceUnderSeededDelaysAtEveryStep) {
  std::vector<std::jthread> ranks;
  ranks.reserve(kStressRanks);
  for (int rank = 0; rank < kStressRanks; ++rank) {
    ranks.emplace_back([rank] {
      const auto segment = std::make_shared<shm::Segment>(Descriptor(), rank);
      const shm::Channels channels = shm::open_channels(segment, rank, kStressRanks, std::make_shared<Meter>(),
                                                        {.timeout = std::chrono::seconds(60)});
      for (int part = 0; part < 30; ++part) {
        stress_buffers(*channels.world, 10);
        EXPECT_EQ(channels.control->share("", {{part}}).tally.sums.front(), part * kStressRanks);
      }
    });
  }
}

}  // namespace
}  // namespace isoshard
