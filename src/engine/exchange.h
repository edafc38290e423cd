// One unit's gradients on their way from every rank to `.grad`: exchange, then fold. Replicated units then also
// gather the folded pieces, so that both strategies add the same numbers in the same order.
#pragma once

#include <vector>

#include "engine/request.h"
#include "engine/unit_state.h"
#include "transport/transport.h"

namespace isoshard {

class Exchange {
 public:
  // Collective. `terms` are this rank's gradients by parameter, and `offers` say what each rank has.
  Exchange(UnitRef unit, std::vector<at::Tensor> terms, std::vector<Offer> offers, Transport& transport);

  const UnitRef& unit() const { return unit_; }
  bool is_done() const { return stage_ == Stage::Done; }

  // Collective. Waits for the transfer that is under way, and takes the next stage.
  void advance(Transport& transport);

 private:
  enum class Stage : std::uint8_t { Exchanging, Spreading, Done };

  // By parameter, the pieces that this rank must fold, in rank order.
  std::vector<std::vector<at::Tensor>> receive_terms(const Transport& transport);

  void fold_shards(const std::vector<std::vector<at::Tensor>>& terms);
  void fold_and_spread(const std::vector<std::vector<at::Tensor>>& terms, Transport& transport);
  void finish_spreading();

  UnitRef unit_;
  std::vector<at::Tensor> terms_;
  std::vector<Offer> offers_;
  std::vector<Layout> layouts_;
  std::vector<bool> is_used_;
  Transfer transfer_;
  Stage stage_ = Stage::Exchanging;
};

}  // namespace isoshard
