// How ranks signal each other in a shared segment: one progress counter and one mailbox a rank.
//
// All ranks take the same steps in the same order, so "every counter has reached n" means that whatever any rank
// wrote before its n-th step can be read.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "comm/shm/segment.h"
#include "isoshard/settings.h"

namespace isoshard::shm {

class Board {
 public:
  using Step = std::uint32_t;  // Wraps around.

  // Errors count ranks from `first_rank`, which is this host's first in the job.
  Board(std::shared_ptr<Segment> segment, std::int64_t offset, int rank, int ranks, const Settings& settings,
        int first_rank = 0);

  // Of the board in the segment, at a whole page.
  std::int64_t end() const;

  Step advance();

  bool have_all_reached(Step step) const;

  // Throws `CommunicationFailure` if a rank dies, gives up or stalls first.
  void await(Step step) const;

  // A message longer than a packet goes in several.
  static constexpr std::size_t kMostPacketBytes = 4096;
  std::vector<std::string> share(const std::string& message);

  void raise_flag(std::uint64_t flag);
  std::uint64_t highest_flag() const;

  void give_up() noexcept;

 private:
  struct Post;

  Post& post_of(int rank) const;
  void await_peer(int peer, Step step) const;
  void throw_if_peer_failed(Step step, bool is_late) const;

  std::shared_ptr<Segment> segment_;
  std::int64_t offset_;
  int rank_;
  int ranks_;
  int first_rank_;
  std::chrono::milliseconds timeout_;
  std::function<void()> check_interrupt_;
  std::size_t packet_bytes_;
  Step steps_ = 0;
  std::uint64_t packets_ = 0;
};

}  // namespace isoshard::shm
