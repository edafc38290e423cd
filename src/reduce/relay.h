// The rest of HSDP's fold. Each replica adds its terms to the running sum and hands it, unrounded, to the next. The
// last one finishes the fold and sends the result to all. Only shards ever pass between replicas.
#pragma once

#include <vector>

#include "comm/communicator.h"
#include "reduce/terms.h"
#include "unit/gradients.h"
#include "unit/parameter_group.h"

namespace isoshard {

// The sum of no terms is -0, which changes no number that it is added to.
at::Tensor partial_sum(const std::vector<at::Tensor>& terms, std::int64_t elements, at::TensorOptions options);

class Relay {
 public:
  // Collective. Both lists of dtypes have `kUnused` for a parameter that no rank used.
  Relay(GroupRef unit, Terms terms, std::vector<at::ScalarType> sum_dtypes, std::vector<at::ScalarType> grad_dtypes,
        GraphStream graph_stream, Communicator& transport);

  // Collective. Waits for the hop that is under way and starts the next. Returns true once `.grad` is set.
  bool advance(Communicator& transport);

 private:
  void hand_on(Communicator& transport);
  void share_result(Communicator& transport);
  int replica() const { return rank_ / unit_->owners(); }

  GroupRef unit_;
  Terms terms_;
  std::vector<at::ScalarType> sum_dtypes_;
  std::vector<at::ScalarType> grad_dtypes_;
  GraphStream graph_stream_;
  int rank_;
  int holder_ = 0;  // The replica whose turn it is.
  Transfer transfer_;
  std::vector<at::Tensor> results_;
};

}  // namespace isoshard
