#include "comm/tcp/transfers.h"

#include <c10/util/StringUtil.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <climits>
#include <csignal>
#include <span>
#include <tuple>

#include "comm/control.h"

namespace isoshard::tcp {

Transfers::Transfers(std::map<int, Descriptor>&& sockets, const Settings& settings)
    : timeout_(settings.timeout.value_or(kDefaultTimeout)),
      check_interrupt_(settings.check_interrupt),
      events_(checked(::epoll_create1(EPOLL_CLOEXEC), "watch its sockets")),
      stop_(checked(::eventfd(0, EFD_CLOEXEC), "watch its sockets")),
      process_(::getpid()) {
  const auto watch = [&](const Descriptor& source, std::uint32_t kinds, Peer* peer) {
    epoll_event event{kinds, {peer}};
    checked(::epoll_ctl(events_.number(), EPOLL_CTL_ADD, source.number(), &event), "watch its sockets");
  };
  watch(stop_, EPOLLIN, nullptr);
  for (auto& [rank, socket] : sockets) {
    Peer& peer = peers_[rank];
    peer.socket = std::move(socket);
    // Edges are enough, since whoever starts a transfer first tries the socket itself.
    watch(peer.socket, EPOLLIN | EPOLLOUT | EPOLLET, &peer);
  }
  thread_ = std::make_unique<std::thread>([this] { run(); });
}

Transfers::~Transfers() {
  // A forked child has neither the thread nor its part in the waits.
  if (::getpid() != process_) {
    std::ignore = thread_.release();
    std::ignore = has_ended_.release();
    return;
  }
  // Closing a socket with unread bytes would drop what it has yet to send. Every rank has started these.
  constexpr std::chrono::seconds kGrace{2};
  std::unique_lock lock(mutex_);
  has_ended_->wait_for(lock, kGrace, [&] {
    return !failure_.empty() || std::ranges::all_of(running_, [](const auto& each) { return each->unfinished == 0; });
  });
  lock.unlock();
  ::eventfd_write(stop_.number(), 1);
  thread_->join();
}

Work Transfers::start(std::vector<Message> messages, Arrival result, std::vector<at::Tensor> sources) {
  const auto transfer = std::make_shared<Transfer>(Transfer{0, std::move(result), std::move(sources)});
  std::list<std::shared_ptr<Transfer>> ended;  // They are freed outside the lock.
  const std::lock_guard lock(mutex_);
  for (auto each = running_.begin(); each != running_.end();) {
    (*each)->unfinished == 0 ? ended.splice(ended.end(), running_, each++) : void(++each);
  }
  running_.push_back(transfer);
  const auto queue = [&](std::deque<Stream>& streams, std::vector<iovec>& pieces, char& filling) {
    std::erase_if(pieces, [](const iovec& piece) { return piece.iov_len == 0; });
    // A replay counts on no rank ending a transfer that another has not begun, so there is always a byte.
    if (pieces.empty()) pieces.push_back({&filling, 1});
    ++transfer->unfinished;
    streams.push_back({transfer.get(), std::move(pieces)});
  };
  for (Message& message : messages) {
    Peer& peer = peers_.at(message.peer);
    queue(peer.outgoing, message.sent, transfer->sent_filling);
    queue(peer.incoming, message.received, transfer->received_filling);
    move_bytes(peer);
  }
  const auto is_complete = [self = shared_from_this(), transfer] {
    const std::lock_guard lock(self->mutex_);
    return transfer->unfinished == 0 || !self->failure_.empty();
  };
  return {is_complete, [self = shared_from_this(), transfer] { return self->wait(transfer); }};
}

Arrival Transfers::wait(const std::shared_ptr<Transfer>& transfer) {
  // How soon a waiting rank notices Ctrl-C.
  constexpr std::chrono::milliseconds kInterruptInterval{50};
  const auto deadline = std::chrono::steady_clock::now() + timeout_;
  std::unique_lock lock(mutex_);
  while (
      !has_ended_->wait_for(lock, kInterruptInterval, [&] { return transfer->unfinished == 0 || !failure_.empty(); })) {
    if (std::chrono::steady_clock::now() > deadline) failure_ = c10::str("Timed out after ", timeout_.count(), " ms");
    // Before Linux 4.18, a full socket need not wake the thread.
    for (auto& [rank, peer] : peers_) move_bytes(peer);
    lock.unlock();
    if (check_interrupt_) check_interrupt_();
    lock.lock();
  }
  if (transfer->unfinished > 0) throw CommunicationFailure(kGroupFailed + failure_);
  running_.remove(transfer);
  return std::move(transfer->result);
}

void Transfers::hang_up() noexcept {
  const std::lock_guard lock(mutex_);
  if (failure_.empty()) failure_ = "Connection closed";
  for (const auto& [rank, peer] : peers_) ::shutdown(peer.socket.number(), SHUT_RDWR);
}

void Transfers::run() {
  sigset_t all;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_BLOCK, &all, nullptr);
  std::array<epoll_event, 64> events{};
  while (true) {
    const int count = ::epoll_wait(events_.number(), events.data(), events.size(), -1);
    for (int index = 0; index < count; ++index) {
      if (events.at(index).data.ptr == nullptr) return;
      const std::lock_guard lock(mutex_);
      move_bytes(*static_cast<Peer*>(events.at(index).data.ptr));
    }
  }
}

void Transfers::move_bytes(Peer& peer) {
  for (bool has_moved = true; has_moved;) {
    has_moved = move_some(peer.socket, peer.outgoing, /*sends=*/true);
    has_moved = move_some(peer.socket, peer.incoming, /*sends=*/false) || has_moved;
  }
  if (peer.incoming.empty()) return;
  // Waking for each packet would take the core from the computing.
  constexpr std::size_t kMostUnread = 1 << 20;
  const Stream& stream = peer.incoming.front();
  std::size_t left = 0;
  for (const iovec& piece : std::span(stream.pieces).subspan(stream.next)) left += piece.iov_len;
  const int least = static_cast<int>(std::min(left, kMostUnread));
  ::setsockopt(peer.socket.number(), SOL_SOCKET, SO_RCVLOWAT, &least, sizeof(least));
}

bool Transfers::move_some(const Descriptor& socket, std::deque<Stream>& streams, bool sends) {
  if (streams.empty() || !failure_.empty()) return false;
  auto& [transfer, pieces, next] = streams.front();
  msghdr header{.msg_iov = &pieces[next], .msg_iovlen = std::min<std::size_t>(pieces.size() - next, IOV_MAX)};
  const ssize_t moved =
      sends ? ::sendmsg(socket.number(), &header, MSG_NOSIGNAL) : ::recvmsg(socket.number(), &header, 0);
  if (moved < 0 && (errno == EAGAIN || errno == EINTR)) return errno == EINTR;
  if (moved <= 0) {
    failure_ = "Connection closed";
    has_ended_->notify_all();
    return false;
  }
  for (auto left = static_cast<std::size_t>(moved); left > 0;) {
    iovec& piece = pieces[next];
    const std::size_t bytes = std::min(left, piece.iov_len);
    piece = {static_cast<char*>(piece.iov_base) + bytes, piece.iov_len - bytes};
    left -= bytes;
    next += piece.iov_len == 0 ? 1 : 0;
  }
  if (next < pieces.size()) return true;
  if (--transfer->unfinished == 0) has_ended_->notify_all();
  streams.pop_front();
  return true;
}

}  // namespace isoshard::tcp
