// How ranks signal each other at the start of a shared segment: one progress counter and one mailbox a rank.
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

namespace isoshard::shm {

class Board {
 public:
  using Step = std::uint32_t;  // Wraps around.

  Board(std::shared_ptr<Segment> segment, int rank, int ranks, std::chrono::milliseconds timeout,
        std::function<void()> check_interrupt);

  // How much of the segment the board takes, in whole pages.
  std::int64_t bytes() const;

  Step advance();

  // Throws `CommunicationFailure` if a rank dies, gives up or stalls first.
  void await(Step step) const;

  // A message longer than a letter goes in several.
  static constexpr std::size_t kMostLetterBytes = 8192;
  std::vector<std::string> share(const std::string& message, std::size_t letter_bytes);

  void give_up() noexcept;

 private:
  struct Post;

  Post& post_of(int rank) const;
  void await_peer(int peer, Step step) const;
  void throw_if_peer_failed(Step step, bool is_late) const;

  std::shared_ptr<Segment> segment_;
  int rank_;
  int ranks_;
  std::chrono::milliseconds timeout_;
  std::function<void()> check_interrupt_;
  Step steps_ = 0;
  std::uint64_t letters_ = 0;
};

}  // namespace isoshard::shm
