// Opens a socket to each of a rank's peers, with no setting to say which network joins them.
//
// A rank listens on each of its interfaces, or on loopback alone if all ranks share a host. A peer tries all of those
// at once, and keeps the first that knows the secret. The listening ends as soon as the peers are in.
#pragma once

#include <netinet/in.h>

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "comm/butterfly.h"
#include "comm/communicator.h"
#include "comm/descriptor.h"
#include "isoshard/settings.h"

namespace isoshard::tcp {

// Equal for processes that share a kernel and a network namespace.
std::uint64_t host_identity();

// Where a rank listens. It travels as bytes, through the process group.
struct Endpoint {
  static constexpr std::size_t kMostAddresses = 16;

  std::array<std::uint64_t, 2> secret{};
  std::uint64_t count = 0;
  std::array<sockaddr_in6, kMostAddresses> addresses{};  // An IPv4 address fits in one too.
};

class Listener {
 public:
  explicit Listener(bool is_on_one_host);

  const Endpoint& endpoint() const { return endpoint_; }

  // `endpoints` are by rank. Throws `CommunicationFailure` if a peer cannot be reached.
  std::map<int, Descriptor> connect(int rank, const std::vector<int>& peers, const std::vector<Endpoint>& endpoints,
                                    const Settings& settings) const;

 private:
  Endpoint endpoint_;
  std::vector<Descriptor> sockets_;
};

// Carries control messages over the sockets that `Listener::connect` has opened.
//
// A rank that cannot go on sends its peers an alarm, which they pass on. A peer that closes its socket without one has
// died, and a peer that does not return one has stalled. So the alarm can carry the name of the rank that is to blame.
std::unique_ptr<Links> make_links(int rank, std::map<int, Descriptor> sockets, const Settings& settings);

// Carries tensors on the CPU. Ranks start a gather's second level at times of their own, so where that goes through
// sockets, it needs its own: `within_host`.
std::unique_ptr<Communicator> make_communicator(int rank, std::map<int, Descriptor> to_all,
                                                std::map<int, Descriptor> within_host, std::shared_ptr<Meter> meter,
                                                const Settings& settings);

}  // namespace isoshard::tcp
