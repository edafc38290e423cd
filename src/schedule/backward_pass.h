// One outermost backward on one rank: gathers units as autograd reaches them, and releases and exchanges them as it
// leaves them.
//
// Ranks may have different graphs, so they need not take the same path. A gather that any rank needs is served in
// the round in which it asks. An exchange starts in the round in which the last rank offers that unit. A rank that
// has finished keeps joining rounds until all have.
#pragma once

#include <list>
#include <map>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "reduce/exchange.h"
#include "schedule/backward_progress.h"
#include "schedule/coordinator.h"
#include "schedule/ready_book.h"

namespace isoshard {

class BackwardPass {
 public:
  BackwardPass(Coordinator& coordinator, BackwardProgress progress);

  // Autograd is about to run a node of the call that began at `begin`.
  void enter(const GroupRef& unit, internals::Sequence begin);

  // Checkpointing is about to run the unit's forward again.
  void recompute(const GroupRef& unit, bool records_graph);

  // A gradient has reached the unit.
  void touch(const GroupRef& unit);

  // This backward builds a graph of its own, whose nodes have no hooks, so nothing is released.
  void note_creates_graph() { creates_graph_ = true; }

  // Whether this thread is running this backward, or one that is nested in it.
  bool claims_this_thread();
  bool began_on_this_thread() const { return threads_.front() == std::this_thread::get_id(); }

  std::vector<std::string> share(const std::string& purpose, const std::string& message);

  void finish();

  // For a backward that threw.
  void abandon();

  // Units whose gradients became final since the last call.
  std::vector<GroupRef> take_finished() { return std::exchange(finished_, {}); }

 private:
  void take_up(const GroupRef& unit);
  void end();
  void gather(const GroupRef& unit, bool needs_values);
  std::vector<GatherRequest> choose_prefetch(const GroupRef& unit);
  bool synchronises(const ParameterGroup& unit) const;
  bool is_done_with(const ParameterGroup& unit) const;
  bool is_exchanging(const ParameterGroup& unit) const;
  void let_go(ParameterGroup& unit) const;
  std::vector<GroupRef> units_of_touched_models() const;

  void make_offers();
  void make_offer(const GroupRef& unit);

  std::vector<Request> hold_round(Request request);
  void require_agreement(const std::map<GroupId, std::vector<ReadyGradients>>& offers, const Request& request);
  void offer_again_with_existing(std::map<GroupId, std::vector<ReadyGradients>>& offers);
  void serve_gathers(const std::vector<Request>& requests);
  void advance_exchanges(std::size_t count, bool to_the_end);

  Coordinator& coordinator_;
  BackwardProgress progress_;
  bool autograd_is_done_ = false;
  bool creates_graph_ = false;
  std::vector<std::thread::id> threads_{std::this_thread::get_id()};
  std::uint32_t rounds_ = 0;

  std::map<GroupId, GroupRef> touched_;
  std::map<GroupId, GroupRef> open_;  // Touched, and not yet released and offered.

  std::vector<ReadyGradients> unsent_;  // They go with the next round.
  std::int64_t unsent_bytes_ = 0;
  ReadyBook book_;
  std::map<GroupId, std::vector<at::Tensor>> offered_;
  std::list<Exchange> exchanges_;
  std::vector<GroupRef> served_;
  std::vector<GroupRef> finished_;
};

}  // namespace isoshard
