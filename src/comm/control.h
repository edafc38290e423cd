// The channel for small messages between ranks. It is the engine's own, and always on the CPU.
//
// Threading: one thread at a time. Every rank makes the same calls in the same order.
#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

#include "comm/by_rank.h"

namespace isoshard {

// A peer died, stalled or gave up. The connection is of no more use.
class CommunicationFailure : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

inline constexpr const char* kGroupFailed = "the process group failed: ";
inline constexpr const char* kAfterFailure = "Look for the first error on the other ranks, then restart the job.";

// Integers that are combined on the way, so that they cost no more on many ranks than on two. A shorter list counts as
// one that ends in zeros.
struct Tally {
  std::vector<std::int64_t> sums;
  std::vector<std::int64_t> maxima;

  void add(const Tally& other);
  auto fields() { return std::tie(sums, maxima); }
};

// What some ranks have said in a round.
struct Bundle {
  ByRank<std::string> messages;
  Tally tally;

  void add(const Bundle& other);
  auto fields() { return std::tie(messages, tally); }
};

class Control {
 public:
  Control(int rank, int ranks) : rank_(rank), ranks_(ranks) {}
  Control(const Control&) = delete;
  Control& operator=(const Control&) = delete;
  virtual ~Control() = default;

  int rank() const { return rank_; }
  int ranks() const { return ranks_; }

  // One round. It blocks, and returns what all ranks said.
  Bundle share(std::string message, Tally tally = {});

  // Outside the rounds, one rank can make a number known to all. It spreads through ranks that are in a round or are
  // asking for it. Neither call blocks.
  virtual void raise_flag(std::uint64_t flag) = 0;
  virtual std::uint64_t highest_flag() = 0;

  // That this rank has sent.
  std::int64_t messages_sent() const { return messages_sent_; }
  std::int64_t bytes_sent() const { return bytes_sent_; }

  // Tells the others that this rank cannot go on. If that is not its own fault, returns what can be learnt of whose it
  // is, as the start of a sentence.
  virtual std::string give_up(bool is_own_fault) noexcept = 0;

 protected:
  virtual Bundle combine(Bundle own) = 0;
  void count_sent(const std::string& message);

 private:
  int rank_;
  int ranks_;
  std::int64_t messages_sent_ = 0;
  std::int64_t bytes_sent_ = 0;
};

// The one way to fail on all ranks. Each turns what its own step threw into text, which is empty if it threw nothing,
// and sends that in a round. All then throw the same error.
std::string cause_of(const std::exception& error);
std::string failure_of(const std::function<void()>& step);
void throw_first_failure(const ByRank<std::string>& failures);

}  // namespace isoshard
