#include "comm/shm/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <random>

namespace isoshard::shm {
namespace {

// A record lock belongs to one process: the kernel drops it when that process dies, and forked children, such
// as DataLoader workers, do not inherit it. An open socket would outlive a rank in its children.
struct flock presence_lock(int rank) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = rank, .l_len = 1};
}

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

Descriptor Segment::create_file() {
  Descriptor file(checked(::memfd_create("isoshard", MFD_CLOEXEC), "create shared memory"));
  checked(::fchmod(file.number(), S_IRUSR | S_IWUSR), "protect shared memory");
  return file;
}

// The mapping is as large as the host's memory, so it never has to move. Only what is reserved costs anything.
Segment::Segment(Descriptor file, int rank)
    : file_(std::move(file)),
      page_map_(::open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC)),
      capacity_(::sysconf(_SC_PHYS_PAGES) * page_bytes()) {
  struct flock lock = presence_lock(rank);
  checked(::fcntl(file_.number(), F_SETLK, &lock), "lock shared memory");
  const auto map = [&](int sharing) {
    return ::mmap(nullptr, capacity_, PROT_READ | PROT_WRITE, sharing | MAP_NORESERVE, file_.number(), 0);
  };
  void* data = map(MAP_SHARED);
  void* private_data = data == MAP_FAILED ? MAP_FAILED : map(MAP_PRIVATE);
  if (private_data == MAP_FAILED) {
    const int error = errno;
    if (data != MAP_FAILED) ::munmap(data, capacity_);
    throw std::system_error(error, std::generic_category(), "map shared memory");
  }
  data_ = static_cast<char*>(data);
  private_data_ = static_cast<char*>(private_data);
}

Segment::~Segment() {
  ::munmap(data_, capacity_);
  ::munmap(private_data_, capacity_);
}

char* Segment::data() const { return data_; }

// Dropping the pages and faulting them in again costs ten times as much as looking, and writes are rare.
void Segment::forget_private_writes(std::int64_t offset, std::int64_t bytes) const noexcept {
  if (may_have_private_pages(private_data_ + offset, bytes)) ::madvise(private_data_ + offset, bytes, MADV_DONTNEED);
}

bool Segment::may_have_private_pages(const char* first, std::int64_t bytes) const {
  // The bits of an entry in the kernel's page map.
  constexpr std::uint64_t kPresentOrSwapped = std::uint64_t{3} << 62;
  constexpr std::uint64_t kOfTheFile = std::uint64_t{1} << 61;
  constexpr std::int64_t kEntryBytes = sizeof(std::uint64_t);
  const auto is_private = [](std::uint64_t page) {
    return (page & kPresentOrSwapped) != 0 && (page & kOfTheFile) == 0;
  };
  std::array<std::uint64_t, 1024> pages;
  std::int64_t next = reinterpret_cast<std::intptr_t>(first) / page_bytes();
  for (const std::int64_t end = next + bytes / page_bytes(); next < end; next += std::ssize(pages)) {
    const std::int64_t count = std::min<std::int64_t>(end - next, std::ssize(pages));
    if (::pread(page_map_.number(), pages.data(), count * kEntryBytes, next * kEntryBytes) != count * kEntryBytes ||
        std::any_of(pages.begin(), pages.begin() + count, is_private)) {
      return true;
    }
  }
  return false;
}

void Segment::reserve(std::int64_t bytes) {
  if (bytes <= reserved_) return;
  int error = ENOMEM;
  if (bytes <= capacity_) {
    do {
      error = ::posix_fallocate(file_.number(), reserved_, bytes - reserved_);
    } while (error == EINTR);
  }
  if (error != 0) throw std::system_error(error, std::generic_category(), "grow shared memory");
  reserved_ = bytes;
}

void Segment::shrink(std::int64_t bytes, bool hand_back) {
  if (bytes >= reserved_) return;
  if (hand_back) checked(::ftruncate(file_.number(), bytes), "shrink shared memory");
  reserved_ = bytes;
}

bool Segment::is_present(int other_rank) const {
  struct flock lock = presence_lock(other_rank);
  checked(::fcntl(file_.number(), F_GETLK, &lock), "look for a peer");
  return lock.l_type != F_UNLCK;
}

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
