#include "comm/shm/shm_communicator.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <gtest/gtest.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <thread>

#include "buffer_stress.h"

namespace isoshard {
namespace {

constexpr int kRanks = kStressRanks;

class SharedMemory : public testing::Test {
 protected:
  // Runs `body` in a process for each rank, and expects each to pass.
  void on_ranks(const std::function<void(const shm::Channels&)>& body) {
    std::fflush(stdout);  // Or each child would print what is buffered.
    std::vector<pid_t> children;
    for (int rank = 0; rank < kRanks; ++rank) {
      children.push_back(::fork());
      if (children.back() == 0) run_rank(rank, body);
    }
    for (const pid_t child : children) {
      int status = -1;
      ::waitpid(child, &status, 0);
      EXPECT_EQ(status, 0);
    }
  }

  std::int64_t bytes_in_memory() const {
    struct stat file {};
    ::fstat(descriptor_, &file);
    return file.st_blocks * 512;
  }

 private:
  [[noreturn]] void run_rank(int rank, const std::function<void(const shm::Channels&)>& body) {
    try {
      at::set_num_threads(1);
      const auto segment = std::make_shared<shm::Segment>(std::move(file_), rank);
      for (int peer = 0; peer < kRanks; ++peer) {
        while (peer != rank && !segment->is_present(peer)) std::this_thread::yield();
      }
      body(shm::open_channels(segment, rank, kRanks, std::make_shared<Meter>(),
                              {.timeout = std::chrono::seconds(60), .poison_released_memory = true}));
    } catch (const std::exception& error) {
      ADD_FAILURE() << error.what();
    }
    std::fflush(stdout);
    ::_exit(HasFailure() ? 1 : 0);
  }

  Descriptor file_ = shm::Segment::create_file();
  int descriptor_ = file_.number();
};

TEST_F(SharedMemory, MessagesOfAnySizeArriveWhole) {
  on_ranks([](const shm::Channels& channels) {
    for (const std::size_t size : {0, 1, 4050, 4096, 100'000}) {
      const auto message_of = [&](int rank) { return std::string(size * rank, static_cast<char>('a' + rank)); };
      const ByRank<std::string> messages = channels.control->share(message_of(channels.world->rank())).messages;
      ASSERT_EQ(messages.count(), kRanks);
      for (int rank = 0; rank < kRanks; ++rank) EXPECT_EQ(messages[rank], message_of(rank));
    }
  });
}

// Released memory is poisoned.
TEST_F(SharedMemory, NoBufferIsReadEarlyOrReusedWhileARankHoldsIt) {
  on_ranks([](const shm::Channels& channels) { stress_buffers(*channels.world, 600); });
}

TEST_F(SharedMemory, AWriteToAGatheredBufferStaysWithItsRankAndEndsWithTheBuffer) {
  on_ranks([](const shm::Channels& channels) {
    for (int round = 0; round < 6; ++round) {
      const auto write = [&](auto& pieces, auto& buffer) { view_bytes(buffer, pieces.front()).fill_(round); };
      channels.control->share("");
      const at::Tensor whole =
          channels.world->all_gather(Layout({{kRanks, 3008}}, kRanks), c10::kCPU, write).wait().bytes;
      const bool writes = channels.world->rank() == round % kRanks;
      if (writes) whole.add_(100);
      channels.control->share("");
      EXPECT_TRUE(is_filled_with(whole, writes ? round + 100 : round));
    }
  });
}

TEST_F(SharedMemory, MemoryThatStaysIdleGoesBackToTheSystem) {
  on_ranks([this](const shm::Channels& channels) {
    const auto gather = [&](std::int64_t row_bytes) {
      const auto write = [](auto& pieces, auto& buffer) { view_bytes(buffer, pieces.front()).fill_(5); };
      channels.control->share("");
      EXPECT_TRUE(is_filled_with(
          channels.world->all_gather(Layout({{kRanks, row_bytes}}, kRanks), c10::kCPU, write).wait().bytes, 5));
    };
    gather(1 << 22);
    EXPECT_GT(bytes_in_memory(), kRanks << 22);
    for (int round = 0; round < 9000; ++round) gather(64);
    EXPECT_LT(bytes_in_memory(), 1 << 20);
    gather(1 << 22);
  });
}

TEST_F(SharedMemory, ARankThatGivesUpEndsItsPeersWait) {
  on_ranks([](const shm::Channels& channels) {
    channels.control->share("");
    if (channels.world->rank() == 1) return static_cast<void>(channels.control->give_up(/*is_own_fault=*/true));
    try {
      channels.control->share("");
      ADD_FAILURE() << "the wait ended without an error";
    } catch (const CommunicationFailure& failure) {
      EXPECT_STREQ(failure.what(), "rank 1 stopped on an error of its own");
    }
  });
}

}  // namespace
}  // namespace isoshard
