// Holds one mesh's rounds (see request.h), numbers its groups, and turns disagreements and faults into errors.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "comm/network.h"
#include "schedule/envelope.h"
#include "schedule/replayer.h"
#include "schedule/scheduled_group.h"

namespace isoshard {

class Coordinator {
 public:
  explicit Coordinator(Network& network);
  Coordinator(const Coordinator&) = delete;
  Coordinator& operator=(const Coordinator&) = delete;
  ~Coordinator() { network_.during_long_waits({}); }

  // Returns every rank's request. Throws on all ranks if the requests cannot be served together, or one has a failure.
  // A `tally` becomes that of all ranks. No recording has a round with one.
  Round meet(Request request, const std::optional<Opening>& opening = {}, Tally* tally = nullptr);

  // For the pass whose opening round has just been met.
  PassNumber current_pass() const { return replayer_.current_pass(); }
  // What this rank will say in that pass's next round if it keeps to the replay, or null.
  const Request* foreseen_request(PassNumber pass) const;
  // Its gradients are wrong, since another rank has left it. Its next round throws.
  bool is_backward_spoiled() const { return !spoiled_.empty(); }

  // A round, which is always real.
  void close_forward(PassNumber pass, const ScheduledGroup& root, bool is_repeatable);
  void end_backward(PassNumber pass, bool is_repeatable);
  void abandon(PassNumber pass) { replayer_.abandon(pass); }

  // This rank has used a prefetched group with no round of its own. The next round checks that all ranks did.
  void note_use(GroupId id) { used_since_round_.push_back(id); }
  void forget_uses() { used_since_round_.clear(); }

  // As `ParameterGroup::store_writes`. The next real round checks that all ranks wrote the same.
  void store_writes(ParameterGroup& group, bool ends_forward = false);

  // The ranks will compare the group's replicas when a forward next ends or a backward begins, if any of them asks.
  void note_doubt(GroupId id) { doubted_.insert(id); }

  // Runs the transfers that a round decided on. If that throws, and not at the same place on every rank, this rank is
  // out of step for good, and says so.
  void carry_out(const Request& request, const std::function<void()>& transfers);
  // The same, just before the next round.
  void defer(std::function<void()> transfers) { deferred_ = std::move(transfers); }

  // Runs work that waits for transfers and starts none. Only a lost peer can put this rank out of step.
  void wait_for(const Request& request, const std::function<void()>& work);

  // Holds a round that throws on all ranks if their descriptions differ.
  void agree_on(const Description& description, Request request);

  // Checks that all ranks have these groups, and numbers them.
  void enrol(const std::vector<ScheduledRef>& groups);

  // For when ranks gave different signatures for a group. All of them call it, and all throw.
  [[noreturn]] void explain_mismatch(const ParameterGroup& group, const Request& request);

  // Throws if this rank has dropped the group.
  ScheduledRef group(GroupId id) const;
  std::vector<ScheduledRef> groups() const;

 private:
  // The latest replayed backward, until the next real round.
  struct Watch {
    std::int64_t opened_in_round;
    std::int64_t begun_before;
    std::int64_t transfers;

    // Higher for a later backward and, within one, for a rank that has started fewer transfers.
    std::uint64_t flag_at(std::int64_t started) const { return (opened_in_round << 24) + (transfers - started); }
  };

  Round replay(Request& request, const std::optional<Opening>& opening);
  Round hold_round(Envelope& own, const std::optional<Opening>& opening, Tally* tally, bool* is_repeatable = nullptr);
  void check(const Envelopes& envelopes, const Requests& requests, const Recording* left, const Request& own);
  void compare_replicas(const Envelopes& envelopes, const Request& own);
  void note_place(Envelope& own) const;
  void serve_remaining_transfers(const Request& request);

  void leave_backward(const Request& request);
  void look_for_leavers();
  void hold_leaving_round(const Envelope& own);
  void throw_if_spoiled();

  Bundle share(const Request& request, std::string message, Tally tally = {});
  Bundle share_unguarded(std::string message, Tally tally = {});
  void compare(const Description& description, const Request& request);
  void guard(const Request& request, const std::function<void()>& work, const std::function<bool()>& is_in_step);

  Network& network_;
  Replayer replayer_;
  std::function<void()> deferred_;
  std::vector<GroupId> used_since_round_;
  std::vector<GatherRequest> written_since_round_;
  std::set<GroupId> doubted_;
  std::map<GroupId, std::weak_ptr<ScheduledGroup>> groups_;
  GroupId next_id_ = 0;
  std::string failure_;

  std::optional<Watch> watch_;
  bool is_in_round_ = false;
  std::string spoiled_;
};

}  // namespace isoshard
