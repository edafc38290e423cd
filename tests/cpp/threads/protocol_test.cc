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
      const auto segment = std::make_shared<shm::Segment>(shm::Descriptor(), rank);
      stress_buffers(*shm::make_communicator(segment, rank, kStressRanks, {.timeout = std::chrono::seconds(60)}), 300);
    });
  }
}

}  // namespace
}  // namespace isoshard
