// Passes a descriptor to other processes of the same user, over a Unix socket that has no file.
// Reaching that socket is also the proof that two ranks can share memory: a shared host name is not.
#pragma once

#include <string>

#include "comm/descriptor.h"

namespace isoshard::shm {

class DescriptorSender {
 public:
  explicit DescriptorSender(int receivers);

  const std::string& address() const { return address_; }

  // Serves receivers that have already connected, so it never blocks.
  void send(const Descriptor& descriptor);

 private:
  std::string address_;
  Descriptor socket_;
};

class DescriptorReceiver {
 public:
  explicit DescriptorReceiver(const std::string& address);

  // Call it once the sender has sent, so that it never blocks.
  Descriptor receive();

 private:
  Descriptor socket_;
};

}  // namespace isoshard::shm
