// Passes a descriptor to other processes of the same user, over a Unix socket that has no file.
// Reaching that socket is also the proof that two ranks can share memory: a shared host name is not.
#pragma once

#include <string>

#include "comm/descriptor.h"

namespace isoshard::shm {

class Giver {
 public:
  explicit Giver(int takers);

  const std::string& address() const { return address_; }

  // Serves takers that have already connected, so it never blocks.
  void give(const Descriptor& descriptor);

 private:
  std::string address_;
  Descriptor socket_;
};

class Taker {
 public:
  explicit Taker(const std::string& address);

  // Call it once the giver has given, so that it never blocks.
  Descriptor take();

 private:
  Descriptor socket_;
};

}  // namespace isoshard::shm
