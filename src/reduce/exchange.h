// One parameter group's gradients on their way from every rank to `.grad`: exchange within a replica, then fold.
//
// Replicated units then gather the folded pieces, and HSDP relays the sum through its replicas, so that every
// strategy adds the same numbers in the same order.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "comm/network.h"
#include "device/side_stream.h"
#include "reduce/relay.h"
#include "reduce/terms.h"
#include "unit/gradients.h"

namespace isoshard {

// One rank's part in an exchange.
struct OwnTerms {
  std::vector<at::Tensor> by_parameter;
  // Set if some of them only stand in for gradients that never came. Once all terms have arrived, it tells whether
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
  // From here on, this rank can finish alone.
  bool has_started_all_transfers() const;

  // Collective until then. Waits for what is under way, and takes the next stage.
  void advance();

 private:
  enum class Stage : std::uint8_t { Exchanging, SummingReplicas, Spreading, Relaying, Stored };

  Stage stage_after_exchange() const;
  void take_stage();
  void fold_shards(const Terms& terms);
  void fold_and_spread(const Terms& terms);
  void finish_spreading();
  void start_relay(Terms terms);
  void finish_relay();
  void store(const GradientWriter& write);

  GroupRef group_;
  std::shared_ptr<const ExchangePlan> plan_;
  Network& network_;
  SideStream& stream_;
  bool sums_natively_;
  std::function<bool(std::size_t, int)> is_absent_everywhere_;
  std::vector<at::ScalarType> grad_dtypes_;  // `kUnused` where no rank has a term.
  GraphStream graph_stream_;
  std::vector<at::Tensor> existing_;
  ArrivingTerms terms_;
  Work spread_;
  std::optional<Relay> relay_;
  Stage stage_ = Stage::Exchanging;
  Fence stored_;
};

}  // namespace isoshard
