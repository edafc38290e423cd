#include <c10/util/StringUtil.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <list>
#include <memory>
#include <random>

#include "comm/control.h"
#include "comm/tcp/sockets.h"

namespace isoshard::tcp {
namespace {

// Every rank is listening before any dials, so a longer wait means that something drops the packets.
constexpr std::chrono::seconds kLongestWait{60};

sockaddr* generic(sockaddr_in6& address) { return reinterpret_cast<sockaddr*>(&address); }
socklen_t size_of(int family) { return family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6); }
Descriptor open_socket(int family) {
  return Descriptor(::socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

bool is_chosen(const ifaddrs& interface, bool wants_loopback) {
  const char* names = std::getenv("GLOO_SOCKET_IFNAME");
  if (wants_loopback || names == nullptr || *names == '\0') {
    return ((interface.ifa_flags & IFF_LOOPBACK) != 0) == wants_loopback;
  }
  return c10::str(",", names, ",").find(c10::str(",", interface.ifa_name, ",")) != std::string::npos;
}

// IPv4 first.
std::vector<sockaddr_in6> own_addresses(bool wants_loopback) {
  ifaddrs* first = nullptr;
  checked(::getifaddrs(&first), "list its network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, ::freeifaddrs);
  std::vector<sockaddr_in6> addresses;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* interface = first; interface != nullptr; interface = interface->ifa_next) {
      if (interface->ifa_addr == nullptr || interface->ifa_addr->sa_family != family) continue;
      if ((interface->ifa_flags & IFF_UP) == 0 || !is_chosen(*interface, wants_loopback)) continue;
      sockaddr_in6 address{};
      std::memcpy(&address, interface->ifa_addr, size_of(family));
      if (family == AF_INET || !IN6_IS_ADDR_LINKLOCAL(&address.sin6_addr)) addresses.push_back(address);
    }
  }
  if (wants_loopback && !addresses.empty()) addresses.resize(1);
  return addresses;
}

// The caller sends one, and the listener returns it on the socket that it keeps.
struct Greeting {
  std::array<std::uint64_t, 2> secret{};
  std::int64_t caller = 0;

  bool operator==(const Greeting&) const = default;
};

struct Handshake {
  Descriptor socket;
  int callee = -1;  // Of a call that this rank made.
  bool has_greeted = false;
  Greeting heard;
  std::size_t bytes_heard = 0;

  bool must_greet() const { return callee >= 0 && !has_greeted; }

  // Both return false if the socket is of no use.
  bool greet(const Greeting& greeting) {
    has_greeted = true;
    return ::send(socket.number(), &greeting, sizeof(greeting), MSG_NOSIGNAL) == sizeof(greeting);
  }
  bool hear() {
    const ssize_t bytes =
        ::recv(socket.number(), reinterpret_cast<char*>(&heard) + bytes_heard, sizeof(heard) - bytes_heard, 0);
    if (bytes > 0) bytes_heard += bytes;
    return bytes > 0 || (bytes < 0 && (errno == EAGAIN || errno == EINTR));
  }
};

void dial(int peer, Endpoint endpoint, std::list<Handshake>& handshakes) {
  for (std::size_t index = 0; index < endpoint.count; ++index) {
    sockaddr_in6& address = endpoint.addresses.at(index);
    Descriptor socket = open_socket(address.sin6_family);
    if (::connect(socket.number(), generic(address), size_of(address.sin6_family)) == 0 || errno == EINPROGRESS) {
      handshakes.push_back({std::move(socket), peer});
    }
  }
}

}  // namespace

// Machines that were started from one snapshot share all but their addresses.
std::uint64_t host_identity() {
  std::string facts;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> facts;
  struct stat network {};
  ::stat("/proc/self/ns/net", &network);
  facts += std::to_string(network.st_ino);
  for (const sockaddr_in6& address : own_addresses(/*wants_loopback=*/false)) {
    facts.append(reinterpret_cast<const char*>(&address), sizeof(address));
  }
  return std::hash<std::string>()(facts);
}

Listener::Listener(bool is_on_one_host) {
  std::random_device entropy;
  for (std::uint64_t& word : endpoint_.secret) word = std::uniform_int_distribution<std::uint64_t>()(entropy);
  for (sockaddr_in6 address : own_addresses(is_on_one_host)) {
    Descriptor socket = open_socket(address.sin6_family);
    socklen_t size = size_of(address.sin6_family);
    if (sockets_.size() == Endpoint::kMostAddresses || ::bind(socket.number(), generic(address), size) != 0 ||
        ::listen(socket.number(), SOMAXCONN) != 0 || ::getsockname(socket.number(), generic(address), &size) != 0) {
      continue;
    }
    endpoint_.addresses.at(endpoint_.count++) = address;
    sockets_.push_back(std::move(socket));
  }
}

// The higher rank of each pair dials.
std::map<int, Descriptor> Listener::connect(int rank, const std::vector<int>& peers,
                                            const std::vector<Endpoint>& endpoints, const Settings& settings) const {
  std::map<int, Descriptor> connected;
  const auto is_awaited = [&](std::int64_t peer) {
    return std::ranges::count(peers, peer) > 0 && !connected.contains(static_cast<int>(peer));
  };
  // Returns whether it is over, for better or worse.
  const auto advance = [&](Handshake& handshake) {
    const bool is_ours = handshake.callee >= 0;
    const Greeting greeting{endpoints[is_ours ? handshake.callee : rank].secret, rank};
    if (handshake.must_greet()) return !handshake.greet(greeting);
    if (!handshake.hear()) return true;
    if (handshake.bytes_heard < sizeof(Greeting)) return false;
    const std::int64_t peer = is_ours ? handshake.callee : handshake.heard.caller;
    if (handshake.heard.secret == greeting.secret && is_awaited(peer) && (is_ours || handshake.greet(greeting))) {
      const int on = 1;
      ::setsockopt(handshake.socket.number(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
      connected.emplace(peer, std::move(handshake.socket));
    }
    return true;
  };

  std::list<Handshake> handshakes;
  for (const int peer : peers) {
    if (peer < rank) dial(peer, endpoints[peer], handshakes);
  }
  const auto timeout = std::min<std::chrono::milliseconds>(kLongestWait, settings.timeout.value_or(kLongestWait));
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  while (connected.size() < peers.size()) {
    for (const int peer : peers) {
      const bool is_ringing =
          peer > rank || std::ranges::any_of(handshakes, [&](const Handshake& h) { return h.callee == peer; });
      if (!is_awaited(peer) || (is_ringing && std::chrono::steady_clock::now() < deadline)) continue;
      throw CommunicationFailure(c10::str("rank ", peer, " did not answer, and ", kGroupFailed,
                                          "no TCP connection could be made. If it is running, let the hosts reach ",
                                          "each other's ports, and unset GLOO_SOCKET_IFNAME or name their network"));
    }
    std::vector<pollfd> events;
    for (const Handshake& handshake : handshakes) {
      events.push_back({handshake.socket.number(), static_cast<short>(handshake.must_greet() ? POLLOUT : POLLIN), 0});
    }
    for (const Descriptor& socket : sockets_) events.push_back({socket.number(), POLLIN, 0});
    if (::poll(events.data(), events.size(), 100) <= 0 && settings.check_interrupt) settings.check_interrupt();

    auto event = events.begin();
    for (auto handshake = handshakes.begin(); handshake != handshakes.end(); ++event) {
      handshake = event->revents != 0 && advance(*handshake) ? handshakes.erase(handshake) : std::next(handshake);
    }
    for (const Descriptor& socket : sockets_) {
      Descriptor call(::accept4(socket.number(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
      if (call.number() >= 0) handshakes.push_back({std::move(call)});
    }
  }
  return connected;
}

}  // namespace isoshard::tcp
