#include <c10/util/StringUtil.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cstring>
#include <deque>

#include "comm/control.h"
#include "comm/tcp/sockets.h"
#include "comm/wire.h"

namespace isoshard::tcp {
namespace {

using Clock = std::chrono::steady_clock;

// How soon a waiting rank notices Ctrl-C.
constexpr int kPollMilliseconds = 50;
// How long a healthy peer may take to return an alarm.
constexpr std::chrono::seconds kAlarmTimeout{2};

enum class Frame : std::uint64_t { Message, Flag, Alarm };  // NOLINT(performance-enum-size): `Header` has no padding.

struct Header {
  std::uint64_t bytes = 0;
  Frame frame = Frame::Message;
};

struct Peer {
  Descriptor socket;
  std::string unsent;
  std::size_t sent_of_that = 0;
  std::string unparsed;
  std::deque<std::string> messages;
  bool is_closed = false;
  bool has_alarmed = false;
};

class SocketLinks final : public Links {
 public:
  SocketLinks(int rank, std::map<int, Descriptor>&& sockets, const Settings& settings)
      : rank_(rank), timeout_(settings.timeout.value_or(kDefaultTimeout)), check_interrupt_(settings.check_interrupt) {
    for (auto& [peer, socket] : sockets) peers_[peer].socket = std::move(socket);
  }

  void send(int rank, const std::string& message) override {
    Peer& peer = peers_.at(rank);
    queue(peer, message, Frame::Message);
    wait_until(peer, [&] { return peer.unsent.empty(); });
  }

  std::string receive(int rank) override {
    Peer& peer = peers_.at(rank);
    wait_until(peer, [&] { return !peer.messages.empty(); });
    std::string message = std::move(peer.messages.front());
    peer.messages.pop_front();
    return message;
  }

  void raise_flag(std::uint64_t flag) override {
    if (flag <= highest_flag_) return;
    highest_flag_ = flag;
    for (auto& [rank, peer] : peers_) queue(peer, wire::encode(flag), Frame::Flag);
  }

  std::uint64_t highest_flag() override {
    move_bytes(/*milliseconds=*/0);
    return highest_flag_;
  }

  std::string give_up(bool is_own_fault) noexcept override {
    if (is_own_fault) blame_ = c10::str("rank ", rank_, " stopped on an error of its own, and ");
    raise_alarm();
    const auto deadline = Clock::now() + kAlarmTimeout;
    for (bool is_late = false; blame_.empty() && !is_late;) {
      is_late = Clock::now() > deadline;
      move_bytes();
      for (const auto& [rank, peer] : peers_) {
        const bool is_missing = !peer.has_alarmed && (peer.is_closed || is_late);
        if (is_missing && blame_.empty()) blame_ = c10::str("rank ", rank, " did not answer, and ");
      }
      if (!blame_.empty()) raise_alarm();
    }
    return blame_;
  }

 private:
  template <typename Condition>
  void wait_until(const Peer& peer, const Condition& is_met) {
    const auto start = Clock::now();
    while (!is_met()) {
      if (has_heard_alarm_) throw CommunicationFailure(c10::str(kGroupFailed, "another rank has given up"));
      if (peer.is_closed) throw CommunicationFailure(c10::str(kGroupFailed, "Connection closed"));
      if (Clock::now() - start > timeout_) {
        throw CommunicationFailure(c10::str(kGroupFailed, "Timed out after ", timeout_.count(), " ms"));
      }
      if (!move_bytes() && check_interrupt_) check_interrupt_();
    }
  }

  void raise_alarm() {
    for (auto& [rank, peer] : peers_) queue(peer, blame_, Frame::Alarm);
  }

  static void queue(Peer& peer, const std::string& text, Frame frame) {
    const Header header{text.size(), frame};
    peer.unsent.append(reinterpret_cast<const char*>(&header), sizeof(header)).append(text);
    write_some(peer);
  }

  // A closed socket shows in the next read, after any alarm that came before it.
  static void write_some(Peer& peer) {
    const ssize_t bytes = ::send(peer.socket.number(), peer.unsent.data() + peer.sent_of_that,
                                 peer.unsent.size() - peer.sent_of_that, MSG_NOSIGNAL);
    if (bytes > 0) peer.sent_of_that += bytes;
    if (peer.sent_of_that == peer.unsent.size()) peer.unsent.erase(0, std::exchange(peer.sent_of_that, 0));
  }

  void read_some(Peer& peer) {
    std::array<char, 1 << 16> buffer;
    const ssize_t bytes = ::recv(peer.socket.number(), buffer.data(), buffer.size(), 0);
    peer.is_closed = bytes == 0 || (bytes < 0 && errno != EAGAIN && errno != EINTR);
    if (bytes > 0) peer.unparsed.append(buffer.data(), bytes);
    for (Header header; peer.unparsed.size() >= sizeof(header);) {
      std::memcpy(&header, peer.unparsed.data(), sizeof(header));
      if (peer.unparsed.size() - sizeof(header) < header.bytes) break;
      std::string text = peer.unparsed.substr(sizeof(header), header.bytes);
      peer.unparsed.erase(0, sizeof(header) + header.bytes);
      if (header.frame == Frame::Message) {
        peer.messages.push_back(std::move(text));
      } else if (header.frame == Frame::Flag) {
        raise_flag(wire::decode<std::uint64_t>(text));
      } else {
        has_heard_alarm_ = peer.has_alarmed = true;
        if (blame_.empty()) blame_ = std::move(text);
      }
    }
  }

  // It reads while it writes, since two peers may send each other more than the sockets hold. False if nothing moved.
  bool move_bytes(int milliseconds = kPollMilliseconds) {
    std::vector<pollfd> events;
    for (const auto& [rank, peer] : peers_) {
      const auto wanted = static_cast<short>(peer.unsent.empty() ? POLLIN : POLLIN | POLLOUT);
      events.push_back({peer.is_closed ? -1 : peer.socket.number(), wanted, 0});
    }
    if (::poll(events.data(), events.size(), milliseconds) <= 0) return false;
    auto event = events.begin();
    for (auto& [rank, peer] : peers_) {
      if ((event->revents & POLLOUT) != 0) write_some(peer);
      if (((event++)->revents & ~POLLOUT) != 0) read_some(peer);
    }
    return true;
  }

  int rank_;
  std::chrono::milliseconds timeout_;
  std::function<void()> check_interrupt_;
  std::map<int, Peer> peers_;
  std::uint64_t highest_flag_ = 0;
  bool has_heard_alarm_ = false;
  std::string blame_;
};

}  // namespace

std::unique_ptr<Links> make_links(int rank, std::map<int, Descriptor> sockets, const Settings& settings) {
  return std::make_unique<SocketLinks>(rank, std::move(sockets), settings);
}

}  // namespace isoshard::tcp
