// The rest of HSDP's fold. Each replica adds its terms to the running sum and hands it, unrounded, to the next. The
// last one finishes the fold and sends the result to all. Only shards ever pass between replicas.
#pragma once

#include <vector>

#include "comm/communicator.h"
#include "reduce/direct.h"
#include "unit/gradients.h"

namespace isoshard {

// The sum of no terms is -0, which changes no number that it is added to.
void sum_into(const Pieces& terms, const std::vector<at::Tensor>& sums);

class Relay {
 public:
  // Collective. Both lists of dtypes have `kUnused` for a parameter that no rank used.
  Relay(GroupRef group, Pieces terms, std::vector<at::ScalarType> sum_dtypes, std::vector<at::ScalarType> grad_dtypes,
        Communicator& replicas);

  // Whether the hop that is under way brings the result.
  bool is_at_last_hop() const { return holder_ == replicas_.ranks() - 1; }

  // Collective. Waits for the hop that is under way and starts the next.
  void advance();

  // After the last hop: by parameter, this rank's flat rows of the new gradient.
  std::vector<at::Tensor> wait_for_result();

 private:
  void hand_on();
  void share_result();
  // From the holder to the replicas from `first` up to `end`.
  SplitsRef splits_for(const std::vector<at::ScalarType>& dtypes, int first, int end) const;
  std::vector<at::Tensor> pieces_of(const at::Tensor& buffer, std::int64_t start,
                                    const std::vector<at::ScalarType>& dtypes) const;
  int owner() const { return group_->rank() % group_->owners(); }
  bool holds() const { return replicas_.rank() == holder_; }

  GroupRef group_;
  Pieces terms_;
  std::vector<at::ScalarType> sum_dtypes_;
  std::vector<at::ScalarType> grad_dtypes_;
  Communicator& replicas_;
  int holder_ = 0;  // The replica that has the running sum.
  Work hop_;
  std::vector<at::Tensor> results_;
};

}  // namespace isoshard
