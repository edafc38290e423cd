// A round by recursive doubling: at each step a rank swaps all that it knows with one peer, and so knows twice as much.
// On W ranks, each has at most log2(W) + 1 peers, and sends each of them one message.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "comm/control.h"

namespace isoshard {

// Ordered messages to and from a rank's peers. Both calls may block, and throw `CommunicationFailure`.
class Links {
 public:
  virtual ~Links() = default;
  virtual void send(int peer, const std::string& message) = 0;
  virtual std::string receive(int peer) = 0;

  // As `Control`'s.
  virtual void raise_flag(std::uint64_t flag) = 0;
  virtual std::uint64_t highest_flag() = 0;
  virtual std::string give_up(bool is_own_fault) noexcept = 0;
};

std::vector<int> butterfly_peers(int rank, int ranks);

// With no links, it sends nothing, and answers as if every rank had said what this one did.
std::unique_ptr<Control> make_butterfly(int rank, int ranks, std::unique_ptr<Links> links);

}  // namespace isoshard
