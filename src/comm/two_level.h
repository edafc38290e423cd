// An all-gather that crosses each link between hosts once. Each rank first gathers from the ranks in its own place on
// the other hosts. The ranks of a host then share what they got.
#pragma once

#include <memory>

#include "comm/communicator.h"
#include "device/buffer_pool.h"

namespace isoshard {

class TwoLevelCommunicator final : public Communicator {
 public:
  // `flat` has all the ranks, host by host. It serves every other call.
  TwoLevelCommunicator(Communicator& flat, Communicator& within, Communicator& between, std::shared_ptr<Meter> meter,
                       BufferPool& pool)
      : Communicator(flat.rank(), flat.ranks(), std::move(meter)),
        flat_(flat),
        within_(within),
        between_(between),
        pool_(pool) {}

  std::unique_ptr<Communicator> split(const Members& members) override { return flat_.split(members); }

 private:
  Work start_all_gather(const Layout& layout, c10::Device device, const PieceWriter& write,
                        const at::Tensor& destination) override;
  Work start_all_to_all(const SplitsRef& splits, c10::Device device, const ParcelWriter& write) override {
    return flat_.start_all_to_all(splits, device, write);
  }

  Work share_within_host(const at::Tensor& parcels, std::int64_t bytes) const;

  Communicator& flat_;
  Communicator& within_;
  Communicator& between_;
  BufferPool& pool_;
};

}  // namespace isoshard
