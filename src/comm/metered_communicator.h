// Counts what passes through another transport, and names its waits in a profiler's trace.
#pragma once

#include <memory>

#include "comm/communicator.h"
#include "isoshard/traffic.h"

namespace isoshard {

class MeteredCommunicator final : public Communicator {
 public:
  explicit MeteredCommunicator(std::unique_ptr<Communicator> inner)
      : Communicator(inner->rank(), inner->ranks(), inner->threshold_divisor()), inner_(std::move(inner)) {}

  Traffic traffic() const;

  // Equal on two ranks only if they have made the same calls, and are in the same one or in none.
  std::string place() const;

  const char* name() const override { return inner_->name(); }
  bool works_in_background() const override { return inner_->works_in_background(); }
  bool sums() const override { return inner_->sums(); }
  void give_up() noexcept override { inner_->give_up(); }

  std::vector<std::string> share(const std::string& message) override;
  Transfer gather(const Layout& layout, c10::Device device, const PieceWriter& write) override;
  Transfer send(const ParcelSizes& bytes, c10::Device device, const ParcelWriter& write) override;
  Transfer reduce_scatter(const at::Tensor& parts) override;

 private:
  Transfer timed(Transfer transfer);

  std::unique_ptr<Communicator> inner_;
  std::int64_t transfers_begun_ = 0;
  std::shared_ptr<Traffic> traffic_ = std::make_shared<Traffic>();  // A transfer may outlive this object.
};

}  // namespace isoshard
