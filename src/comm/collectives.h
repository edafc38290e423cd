// A communicator for ranks that share no memory. It packs and unpacks, and a back end carries the buffers.
#pragma once

#include <memory>

#include "comm/communicator.h"
#include "isoshard/settings.h"

namespace isoshard {

// Buffers are flat and contiguous. Each call's result is its output.
class Collectives {
 public:
  virtual ~Collectives() = default;

  virtual Work all_gather(const at::Tensor& output, const at::Tensor& input) = 0;
  virtual Work all_to_all(const at::Tensor& output, const at::Tensor& input, const SplitsRef& splits) = 0;
  virtual Work broadcast(const at::Tensor& buffer) = 0;  // From the first rank.
  virtual Work reduce_scatter(const at::Tensor& output, const at::Tensor& input) = 0;
  virtual Work all_reduce(const at::Tensor& values, Reduction reduction) = 0;

  // Null if the back end has no group of these ranks. Their collectives then run among all, with empty parcels.
  virtual std::shared_ptr<Collectives> subgroup(const Members& members) = 0;

  // There are no peers. An all-gather in place repeats this rank's input, and the other results are zeros.
  virtual bool is_dry_run() const { return false; }

  virtual void give_up() noexcept = 0;
};

std::unique_ptr<Communicator> make_communicator_over(std::shared_ptr<Collectives> collectives, int rank, int ranks,
                                                     std::shared_ptr<Meter> meter, const Settings& settings);

}  // namespace isoshard
