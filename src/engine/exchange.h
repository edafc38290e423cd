// One unit's gradients on their way from every rank to `.grad`: exchange within a replica, then fold.
//
// Replicated units then gather the folded pieces, and HSDP relays the sum through its replicas, so that every
// strategy adds the same numbers in the same order.
#pragma once

#include <optional>
#include <vector>

#include "engine/relay.h"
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
  enum class Stage : std::uint8_t { Exchanging, Spreading, Relaying, Done };

  std::int64_t row_bytes(std::size_t parameter, at::ScalarType dtype) const;
  Transfer start_exchange(Transport& transport);
  Transfer start_native_sum(Transport& transport);
  Terms receive_terms(const Transport& transport);
  void fold_shards(const Terms& terms);
  void fold_and_spread(const Terms& terms, Transport& transport);
  void finish_spreading();
  void start_relay(Terms terms, Transport& transport);

  UnitRef unit_;
  std::vector<at::Tensor> terms_;
  std::vector<Offer> offers_;
  std::vector<Layout> layouts_;
  std::vector<bool> is_used_;
  std::vector<at::ScalarType> native_dtypes_;
  Transfer transfer_;
  std::optional<Relay> relay_;
  Stage stage_ = Stage::Exchanging;
};

}  // namespace isoshard
