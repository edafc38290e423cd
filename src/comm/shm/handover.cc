#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cstring>
#include <random>

#include "comm/shm/segment.h"

namespace isoshard::shm {
namespace {

Descriptor open_socket() {
  return Descriptor(checked(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "open a Unix socket"));
}

// The leading zero byte puts the name in the abstract namespace, where it ends with the socket.
sockaddr_un abstract_address(const std::string& name) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  name.copy(&address.sun_path[1], sizeof(address.sun_path) - 1);
  return address;
}

std::string random_name() {
  std::random_device random;
  std::string name = "isoshard";
  for (int word = 0; word < 4; ++word) name += "-" + std::to_string(random());
  return name;
}

bool peer_is_same_user(const Descriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  checked(::getsockopt(socket.number(), SOL_SOCKET, SO_PEERCRED, &peer, &size), "identify a peer");
  return peer.uid == ::geteuid();
}

// One byte of data, with room beside it for one descriptor.
class Envelope {
 public:
  Envelope() {
    header_.msg_iov = &data_;
    header_.msg_iovlen = 1;
    header_.msg_control = control_.data();
    header_.msg_controllen = control_.size();
  }
  Envelope(const Envelope&) = delete;
  Envelope& operator=(const Envelope&) = delete;

  msghdr* header() { return &header_; }

 private:
  char byte_ = 0;
  iovec data_{&byte_, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control_{};
  msghdr header_{};
};

}  // namespace

DescriptorSender::DescriptorSender(int receivers) : address_(random_name()), socket_(open_socket()) {
  const sockaddr_un address = abstract_address(address_);
  checked(::bind(socket_.number(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)), "bind a Unix socket");
  checked(::listen(socket_.number(), receivers), "listen on a Unix socket");
}

void DescriptorSender::send(const Descriptor& descriptor) {
  while (true) {
    const Descriptor receiver(::accept4(socket_.number(), nullptr, nullptr, SOCK_CLOEXEC));
    if (receiver.number() < 0 && errno == EAGAIN) return;
    checked(receiver.number(), "accept a peer");
    if (!peer_is_same_user(receiver)) continue;

    Envelope envelope;
    cmsghdr* rights = CMSG_FIRSTHDR(envelope.header());
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof(int));
    const int number = descriptor.number();
    std::memcpy(CMSG_DATA(rights), &number, sizeof(number));
    checked(::sendmsg(receiver.number(), envelope.header(), MSG_NOSIGNAL), "send a descriptor");
  }
}

DescriptorReceiver::DescriptorReceiver(const std::string& address) : socket_(open_socket()) {
  const sockaddr_un target = abstract_address(address);
  checked(::connect(socket_.number(), reinterpret_cast<const sockaddr*>(&target), sizeof(target)),
          "reach rank 0, which may be on another host");
  if (!peer_is_same_user(socket_)) throw std::system_error(EACCES, std::generic_category(), "join another user's rank");
}

Descriptor DescriptorReceiver::receive() {
  Envelope envelope;
  checked(::recvmsg(socket_.number(), envelope.header(), MSG_CMSG_CLOEXEC), "receive a descriptor");
  const cmsghdr* rights = CMSG_FIRSTHDR(envelope.header());
  if (rights == nullptr || rights->cmsg_type != SCM_RIGHTS) {
    throw std::system_error(EPROTO, std::generic_category(), "receive a descriptor");
  }
  int number = -1;
  std::memcpy(&number, CMSG_DATA(rights), sizeof(number));
  return Descriptor(number);
}

}  // namespace isoshard::shm
