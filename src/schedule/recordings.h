// Passes that the ranks have negotiated, kept so that they can be replayed.
#pragma once

#include <algorithm>
#include <cstdint>
#include <list>
#include <memory>
#include <vector>

#include "comm/communicator.h"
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

class Recordings {
 public:
  // Null unless that pass has repeated often enough.
  RecordingRef find(std::uint64_t key) const {
    const auto entry = std::find_if(entries_.begin(), entries_.end(), [&](const Entry& e) { return e.key == key; });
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
    const auto entry = std::find_if(entries_.begin(), entries_.end(), [&](const Entry& e) { return e.key == key; });
    if (entry != entries_.end()) return *entry;
    if (entries_.size() == kMostEntries) entries_.pop_front();
    return entries_.emplace_back(Entry{key});
  }

  std::list<Entry> entries_;
};

}  // namespace isoshard
