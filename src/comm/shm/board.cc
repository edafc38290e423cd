#include "comm/shm/board.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <climits>

#include "comm/control.h"
#include "layout/layout.h"

namespace isoshard::shm {
namespace {

using Clock = std::chrono::steady_clock;

// Ranks in step are usually this close, and sleeping costs tens of microseconds. The spin yields, so that ranks
// which share a core still make way for each other.
constexpr auto kSpin = std::chrono::microseconds(2000);

// How soon a sleeping rank notices a dead peer or Ctrl-C.
constexpr timespec kNap{0, 50'000'000};

void futex(std::atomic<Board::Step>& word, int operation, std::uint32_t value, const timespec* timeout) {
  ::syscall(SYS_futex, &word, operation, value, timeout, nullptr, 0);
}

bool has_reached(Board::Step progress, Board::Step step) { return static_cast<std::int32_t>(progress - step) >= 0; }

}  // namespace

struct Packet {
  std::uint64_t message_bytes;
  std::array<char, Board::kMostPacketBytes> text;
};

// Fresh shared memory is zero, which is every member's starting value.
struct alignas(kAlignment) Board::Post {
  std::atomic<Step> progress;
  std::atomic<std::uint32_t> sleepers;
  std::atomic<bool> gave_up;
  std::atomic<std::uint64_t> flag;
  // Two are enough: a rank writes packet n + 2 only after all have posted n + 1, and so have read n.
  std::array<Packet, 2> packets;
};

Board::Board(std::shared_ptr<Segment> segment, std::int64_t offset, int rank, int ranks, const Settings& settings,
             int first_rank)
    : segment_(std::move(segment)),
      offset_(offset),
      rank_(rank),
      ranks_(ranks),
      first_rank_(first_rank),
      timeout_(settings.timeout.value_or(kDefaultTimeout)),
      check_interrupt_(settings.check_interrupt),
      packet_bytes_(std::max<std::size_t>(kAlignment, kMostPacketBytes / settings.threshold_divisor)) {
  segment_->reserve(end());
}

std::int64_t Board::end() const {
  return aligned(offset_ + static_cast<std::int64_t>(sizeof(Post)) * ranks_, page_bytes());
}

Board::Post& Board::post_of(int rank) const { return reinterpret_cast<Post*>(segment_->data() + offset_)[rank]; }

Board::Step Board::advance() {
  Post& post = post_of(rank_);
  // Sequentially consistent: either this sees the sleeper, or the sleeper's futex sees the new value.
  post.progress.store(++steps_);
  if (post.sleepers.load() > 0) futex(post.progress, FUTEX_WAKE, INT_MAX, nullptr);
  return steps_;
}

bool Board::have_all_reached(Step step) const {
  for (int peer = 0; peer < ranks_; ++peer) {
    if (!has_reached(post_of(peer).progress.load(), step)) return false;
  }
  return true;
}

void Board::await(Step step) const {
  for (int peer = 0; peer < ranks_; ++peer) {
    if (!has_reached(post_of(peer).progress.load(), step)) await_peer(peer, step);
  }
}

void Board::await_peer(int peer, Step step) const {
  Post& post = post_of(peer);
  const auto start = Clock::now();
  while (Clock::now() - start < kSpin) {
    if (has_reached(post.progress.load(), step)) return;
    ::sched_yield();
  }
  while (true) {
    const Step progress = post.progress.load();
    if (has_reached(progress, step)) return;
    // A short wait spares the system calls for every peer.
    if (const auto waited = Clock::now() - start; waited > 10 * kSpin) throw_if_peer_failed(step, waited > timeout_);
    post.sleepers.fetch_add(1);
    futex(post.progress, FUTEX_WAIT, progress, &kNap);
    post.sleepers.fetch_sub(1);
    if (check_interrupt_ && !has_reached(post.progress.load(), step)) check_interrupt_();
  }
}

// The rank that is being waited for may itself be waiting, so this looks for the one that is to blame.
void Board::throw_if_peer_failed(Step step, bool is_late) const {
  const auto name_of = [&](int peer) { return "rank " + std::to_string(first_rank_ + peer); };
  int failed_peer = -1;
  int slowest = -1;
  for (int peer = 0; peer < ranks_; ++peer) {
    const Post& post = post_of(peer);
    // Looked at before the progress, since a rank may take its last step and then leave.
    const bool gave_up = post.gave_up.load();
    const bool is_gone = peer != rank_ && !segment_->is_present(peer);
    const Step progress = post.progress.load();
    if (has_reached(progress, step)) continue;
    if (is_gone && !gave_up) throw CommunicationFailure(name_of(peer) + " has exited or was killed");
    const auto is_behind = [&](int other) {
      return other < 0 || !has_reached(progress, post_of(other).progress.load());
    };
    if (gave_up && is_behind(failed_peer)) failed_peer = peer;
    if (is_behind(slowest)) slowest = peer;
  }
  if (failed_peer >= 0) throw CommunicationFailure(name_of(failed_peer) + " stopped on an error of its own");
  if (is_late && slowest >= 0) {
    throw CommunicationFailure(name_of(slowest) + " did not answer within the timeout of " +
                               std::to_string(timeout_.count()) + " ms");
  }
}

std::vector<std::string> Board::share(const std::string& message) {
  std::vector<std::string> messages(ranks_);
  std::size_t sent = 0;
  std::size_t longest = 0;
  do {
    const std::size_t box = packets_++ % 2;
    Packet& outgoing = post_of(rank_).packets[box];
    outgoing.message_bytes = message.size();
    if (sent < message.size()) message.copy(outgoing.text.data(), packet_bytes_, sent);
    await(advance());
    for (int peer = 0; peer < ranks_; ++peer) {
      const Packet& incoming = post_of(peer).packets[box];
      messages[peer].append(incoming.text.data(),
                            std::min(packet_bytes_, incoming.message_bytes - messages[peer].size()));
      longest = std::max(longest, incoming.message_bytes);
    }
    sent += packet_bytes_;
  } while (sent < longest);
  return messages;
}

void Board::raise_flag(std::uint64_t flag) { post_of(rank_).flag.store(flag); }

std::uint64_t Board::highest_flag() const {
  std::uint64_t highest = 0;
  for (int peer = 0; peer < ranks_; ++peer) highest = std::max(highest, post_of(peer).flag.load());
  return highest;
}

void Board::give_up() noexcept { post_of(rank_).gave_up.store(true); }

}  // namespace isoshard::shm
