// One parameter group's gradients on their way from every rank to `.grad`. Whatever the route, the same numbers are
// added in the same order.
//
//   direct:   Exchanging, fold                [, Spreading]     Replicated units and HSDP's replicas each fold a
//   staged:   Exchanging, Crossing, fold      [, Spreading]     piece, and then gather the pieces.
//   relayed:  Exchanging, Relaying
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "comm/network.h"
#include "device/side_stream.h"
#include "reduce/exchange_plan.h"
#include "reduce/relay.h"
#include "reduce/tree_total.h"
#include "unit/gradients.h"

namespace isoshard {

// One rank's part in an exchange.
struct OwnTerms {
  std::vector<at::Tensor> by_parameter;
  // The k at which the exchange's micro-batches begin, and at which this rank's term does.
  std::int64_t first_of_all = 0;
  std::int64_t first = 0;
  bool ends_step = false;  // The tree's open branches need not be kept.
  // Set if some of them are only -0, for gradients that never came. Once all terms have arrived, it tells whether
  // every rank's did so.
  std::function<bool(std::size_t parameter, int senders)> is_absent_everywhere;
};

class Exchange {
 public:
  // Collective.
  Exchange(GroupRef group, const OwnTerms& own, std::shared_ptr<const ExchangePlan> plan, Network& network,
           SideStream& stream);

  const GroupRef& group() const { return group_; }
  bool is_done() const { return stage_ == Stage::Stored && !stored_.is_pending(); }
  // Or else its terms go into a branch that a host is adding up.
  bool changes_gradients() const { return plan_->place().ends_branch; }
  // From here on, this rank can finish alone.
  bool has_started_all_transfers() const;

  // Collective until then. Waits for what is under way, and takes the next stage.
  void advance();

 private:
  enum class Stage : std::uint8_t { Exchanging, Crossing, SummingReplicas, Spreading, Relaying, Stored };

  Stage stage_after(Stage stage) const;
  std::int64_t origin() const { return first_of_all_ - plan_->place().first; }
  std::int64_t end_of_all() const;
  void fold_into_gradients(std::vector<Total>& totals);

  void take_stage();
  void take_terms(Pieces terms);
  void add_to_team_branch(std::vector<Terms>& sums);
  void start_crossing(std::vector<Terms> sums);
  void fold(std::vector<Terms> sums);
  Layout layout_of_spread() const;
  void fold_and_spread(std::vector<Terms>& sums);
  void finish_spreading();
  void start_relay(Pieces terms);
  void finish_relay();
  void store(const GradientWriter& write);

  GroupRef group_;
  std::shared_ptr<const ExchangePlan> plan_;
  Network& network_;
  SideStream& stream_;
  bool sums_natively_;
  std::int64_t first_of_all_;
  std::int64_t own_first_;
  bool ends_step_;
  bool is_marked_;  // Its k tells where a step begins, so nothing need look for a cleared `.grad`.
  // By parameter, if set: whether all of its terms were such zeros.
  std::vector<std::function<bool()>> is_absent_;
  std::vector<at::ScalarType> grad_dtypes_;  // `kUnused` where no rank has a term.
  GraphStream graph_stream_;
  std::vector<at::Tensor> existing_;
  ArrivingPieces terms_;
  Work spread_;
  std::optional<Relay> relay_;
  Stage stage_ = Stage::Exchanging;
  Fence stored_;
};

}  // namespace isoshard
