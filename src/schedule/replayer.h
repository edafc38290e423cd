// Agree once, then replay. While a rank's requests are those of a recording, it takes each round's result from there.
//
//   Idle --a pass's first round--> Recording or Replaying --the pass ends, or this rank leaves it--> Idle
//
// A backward opens with a real round. Each rank has read its graph by then, and names the recording that fits, so ranks
// on different paths find out before anything is sent, and negotiate. It needs no closing round.
//
// A forward closes with a real round. It needs no opening one if the forecast expects it. A rank that does anything
// else first serves the recording's remaining gathers, with zeros, so that no other waits for it. The next real round
// then shows whether all left at the same place. If not, all raise, and no result is returned.
//
// This class keeps the books and sends nothing. The coordinator holds the rounds.
#pragma once

#include <algorithm>
#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <vector>

#include "comm/communicator.h"
#include "comm/network.h"
#include "schedule/forecast.h"
#include "schedule/request.h"

namespace isoshard {

struct Recording {
  std::int64_t id = 0;  // The same on every rank.
  std::uint64_t key = 0;
  bool is_backward = false;
  std::vector<Round> rounds;
  std::vector<BlankTransfer> transfers;
};
using RecordingRef = std::shared_ptr<const Recording>;

// Passes that the ranks have negotiated, kept so that they can be replayed.
class Recordings {
 public:
  // Null unless that pass has repeated often enough.
  RecordingRef find(std::uint64_t key) const {
    const auto entry = std::ranges::find_if(entries_, [&](const Entry& e) { return e.key == key; });
    return entry != entries_.end() && entry->backoff.is_over() ? entry->recording : nullptr;
  }

  void keep(RecordingRef recording) {
    Entry& entry = entry_for(recording->key);
    entry.recording = std::move(recording);
    entry.backoff.count();
  }

  // The pass was not one that could be repeated, or a replay of it went another way.
  void note_irregular(std::uint64_t key) { entry_for(key).backoff.restart(); }
  void note_left(std::uint64_t key) { entry_for(key).backoff.note_miss(); }

 private:
  // Enough for a pipeline's stages, each with and without synchronisation.
  static constexpr std::size_t kMostEntries = 64;

  struct Entry {
    std::uint64_t key;
    RecordingRef recording;
    Backoff backoff;
  };

  Entry& entry_for(std::uint64_t key) {
    const auto entry = std::ranges::find_if(entries_, [&](const Entry& e) { return e.key == key; });
    if (entry != entries_.end()) return *entry;
    if (entries_.size() == kMostEntries) entries_.pop_front();
    return entries_.emplace_back(Entry{key});
  }

  std::list<Entry> entries_;
};

// Goes with the first request of a pass that may be recorded. Passes with the same key should send the same requests.
struct Opening {
  std::uint64_t key = 0;
  bool is_backward = false;
};

// Tells a pass whether the recording or the replay that is going on is its own. Zero for none.
using PassNumber = std::int64_t;

class Replayer {
 public:
  explicit Replayer(Network& network) : network_(network) {}
  Replayer(const Replayer&) = delete;
  Replayer& operator=(const Replayer&) = delete;

  // The round's result, if the request is the next of a replay. It begins the forward that is expected.
  Round follow(const Request& request, const std::optional<Opening>& opening);

  // Null unless there is a replay.
  const RecordingRef& replayed() const { return replayed_; }
  std::size_t rounds_followed() const { return next_round_; }
  std::size_t transfers_started() const { return network_.meter().traffic.transfers - transfers_before_; }
  bool was_abandoned() const { return was_abandoned_; }
  // What this rank said in the replay's next round, or null.
  const Request* next_request() const;

  // For after the remaining transfers have been served, or all ranks have agreed to do without them.
  void leave(bool ran_to_the_end);
  void cancel_expected();

  // Of the recording that this rank would replay, or zero.
  std::int64_t offer(const Opening& opening, const Request& request) const;

  // After every real round. `opening` is set only if all ranks open a pass, and `replays` if all offered the same.
  void note_round(const Round& round, const std::optional<Opening>& opening, bool replays);

  PassNumber current_pass() const { return replayed_ || recorded_ ? passes_ : 0; }
  // A forward must be called repeatable on all ranks or on none.
  void end_forward(PassNumber pass, GroupId root, bool is_repeatable);
  void end_backward(PassNumber pass, bool is_repeatable);
  void abandon(PassNumber pass);

  // After an error on all ranks, which may no longer know the same.
  void forget_forwards();

 private:
  Recordings& library_for(bool is_backward) { return is_backward ? backwards_ : forwards_; }
  void begin_replay(RecordingRef recording, std::size_t next_round);
  void stop_recording(bool is_repeatable);
  void arrive_at(Purpose purpose, std::uint64_t detail);

  Network& network_;
  Recordings forwards_;
  Recordings backwards_;
  Forecast forecast_;
  RecordingRef expected_;
  PassNumber passes_ = 0;

  std::shared_ptr<Recording> recorded_;

  RecordingRef replayed_;
  std::size_t next_round_ = 0;
  std::int64_t transfers_before_ = 0;
  bool was_abandoned_ = false;
};

}  // namespace isoshard
