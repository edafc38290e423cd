// One unit's gradients on their way from every rank to `.grad`: exchange within a replica, then fold.
//
// Replicated units then gather the folded pieces, and HSDP relays the sum through its replicas, so that every
// strategy adds the same numbers in the same order.
#pragma once

#include <optional>
#include <vector>

#include "comm/communicator.h"
#include "device/side_stream.h"
#include "reduce/ready_gradients.h"
#include "reduce/relay.h"
#include "reduce/terms.h"
#include "unit/gradients.h"
#include "unit/parameter_group.h"

namespace isoshard {

class Exchange {
 public:
  // Collective. `gradients` are this rank's by parameter, and `offers` say what each rank has.
  Exchange(GroupRef unit, const std::vector<at::Tensor>& gradients, std::vector<ReadyGradients> offers,
           Communicator& transport, SideStream& stream);

  const GroupRef& unit() const { return unit_; }
  bool is_done() const { return stage_ == Stage::Stored && !stored_.is_pending(); }

  // Collective. Waits for what is under way, and takes the next stage.
  void advance();

 private:
  enum class Stage : std::uint8_t { Exchanging, Spreading, Relaying, Stored };

  void take_stage();
  void fold_shards(const Terms& terms);
  void fold_and_spread(const Terms& terms);
  void finish_spreading();
  void start_relay(Terms terms);

  GroupRef unit_;
  std::vector<ReadyGradients> offers_;
  Communicator& transport_;
  SideStream& stream_;
  std::vector<bool> is_used_;
  std::vector<at::ScalarType> grad_dtypes_;  // `kUnused` where no rank has a term.
  GraphStream graph_stream_;
  std::vector<at::Tensor> existing_;
  ArrivingTerms terms_;
  Transfer spread_;
  std::optional<Relay> relay_;
  Stage stage_ = Stage::Exchanging;
  Fence stored_;
};

}  // namespace isoshard
