// One outermost backward on one rank and one mesh: gathers groups as autograd reaches them, and releases and exchanges
// them as it leaves them.
//
// Ranks may have different graphs, so they need not take the same path. A gather that any rank needs is served in
// the round in which it asks. An exchange starts in the round in which the last rank offers that group's gradients. A
// rank that has finished keeps joining rounds until all have.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "schedule/backward_progress.h"
#include "schedule/mesh.h"
#include "schedule/request.h"

namespace isoshard {

using ReadyGroups = std::map<GroupId, ByRank<ReadyGradients>>;

// Which ranks have their gradients ready for which groups in this backward. All ranks keep the same book.
class ReadyBook {
 public:
  // Enters a round's. Takes out and returns the groups that are now ready on every rank.
  ReadyGroups enter(const Requests& requests) {
    ReadyGroups complete;
    for (const auto& [first, end, request] : requests.runs()) {
      for (const ReadyGradients& ready : request.ready) {
        ByRank<ReadyGradients>& by_rank = open_[ready.group.id];
        by_rank.add(first, end, ready);
        if (by_rank.count() == requests.runs().back().end) complete.insert(open_.extract(ready.group.id));
      }
    }
    return complete;
  }

  // Groups that others have ready and this rank has not.
  std::vector<GroupId> awaiting(int rank) const {
    std::vector<GroupId> groups;
    for (const auto& [id, by_rank] : open_) {
      if (!by_rank.has(rank)) groups.push_back(id);
    }
    return groups;
  }

  bool is_empty() const { return open_.empty(); }

 private:
  ReadyGroups open_;
};

class BackwardPass {
 public:
  BackwardPass(std::shared_ptr<Mesh> mesh, BackwardProgress progress);

  Mesh& mesh() const { return *mesh_; }

  // Its forward's, on an accelerator. Autograd ends a backward on the caller's, which may be another.
  std::optional<c10::Stream> stream() const { return stream_; }

  // The backward has reached this model, on some mesh.
  void include(const Model& model) { models_.insert(&model); }

  // Autograd is about to run a node of the call that began at `begin`.
  void enter(const ScheduledRef& group, internals::Sequence begin);

  // Checkpointing is about to run the group's forward again.
  void recompute(const ScheduledRef& group, bool records_graph);

  // A gradient is about to reach the group.
  void receive(const ScheduledRef& group);

  // This backward builds a graph of its own, whose nodes have no hooks, so nothing is released.
  void note_creates_graph() { creates_graph_ = true; }
  // Its last exchanges need not have ended when it does.
  void leave_exchanges_running() { leaves_exchanges_running_ = true; }

  // Serves the others' gathers and exchanges until every rank has come to this same call.
  void wait_for_all_in(const std::string& purpose);

  void finish();

  // For a backward that threw.
  void abandon();

 private:
  void touch(const ScheduledRef& group);
  void take_up(const ScheduledRef& group);
  void end();
  void gather(const ScheduledRef& group, bool needs_values);
  std::vector<GatherRequest> choose_prefetch(const ScheduledRef& group);
  bool synchronises(const ScheduledGroup& group) const;
  bool may_precede_step(const ScheduledGroup& group) const;
  bool needs_no_other_rank(const std::vector<ScheduledRef>& groups) const;
  bool is_done_with(const ScheduledGroup& group) const;
  bool is_exchanging(const ScheduledGroup& group) const;
  void let_go(ScheduledGroup& group) const;
  std::vector<ScheduledRef> groups_of_reached_models() const;

  bool has_all_gradients(ScheduledGroup& bucket) const;
  bool ends_branch_of(const ScheduledGroup& group) const;
  void make_offers();
  bool offer(const ScheduledRef& group);
  void make_offer(const ScheduledRef& group, std::int64_t wave);
  const ReadyGradients* foreseen_offer(const ScheduledGroup& group) const;
  void zero_absent_terms(const ScheduledGroup& group, const ReadyGradients& foreseen, OwnTerms& own);
  void note_missing_gradients(const ScheduledGroup& group);

  Round hold_round(Request request);
  void require_agreement(const ReadyGroups& groups, const Request& request);
  void offer_again_if_unlike(ReadyGroups& groups);
  void serve_gathers(const Requests& requests);

  std::shared_ptr<Mesh> mesh_;
  Coordinator& coordinator_;
  BackwardProgress progress_;
  BackwardOutlook outlook_;
  bool returns_gradients_;
  std::optional<c10::Stream> stream_;
  PassNumber pass_ = 0;
  std::int64_t opened_in_round_ = 0;
  // The next backward with this outlook would send the same requests.
  bool is_repeatable_ = true;
  bool has_nested_ = false;
  std::vector<const Parameter*> missing_;  // Trainable, and given no gradient.

  bool autograd_is_done_ = false;
  bool creates_graph_ = false;
  bool leaves_exchanges_running_ = false;
  std::uint32_t rounds_ = 0;

  std::set<const Model*> models_;
  std::map<GroupId, ScheduledRef> touched_;
  std::map<GroupId, ScheduledRef> open_;  // Touched, and not yet released and offered.

  std::vector<ReadyGradients> unsent_;  // They go with the next round.
  std::int64_t unsent_bytes_ = 0;
  ReadyBook book_;
  std::map<GroupId, OwnTerms> offered_;
  std::set<GroupId> ever_offered_;
  std::set<const TreeProgress*> fed_;  // The models to which this backward gives a gradient, here or on another rank.

  ScheduledRef last_bucket_;  // That a gradient has reached.
  std::set<GroupId> full_buckets_;
  std::vector<ScheduledRef> served_;
};

}  // namespace isoshard
