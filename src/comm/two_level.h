// An all-gather that crosses each link between hosts once. Each rank first gathers from the ranks in its own place on
// the other hosts. The ranks of a host then share what they got.
#pragma once

#include <memory>
#include <optional>

#include "comm/communicator.h"
#include "device/buffer_pool.h"
#include "device/bytes.h"
#include "device/segments.h"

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
                        const at::Tensor& destination) override {
    // One rank has it all, so it is a broadcast.
    if (layout.parcel_bytes(1) == 0) return flat_.start_all_gather(layout, device, write, destination);

    const std::int64_t stride = layout.parcel_bytes(0);
    const auto write_parcel = [&](const std::vector<ByteRange>& pieces, const at::Tensor& buffer) {
      write(layout.pieces_in_parcel(rank()), view_bytes(buffer, pieces.front()));
    };
    const Layout by_host({{between_.ranks(), stride}}, between_.ranks());
    const auto sharing = std::make_shared<std::optional<Work>>();
    auto second_level = [this, sharing, bytes = by_host.whole_bytes(),
                         crossing = between_.start_all_gather(by_host, device, write_parcel, {})]() mutable {
      *sharing = share_within_host(crossing.wait().bytes, bytes);
    };
    // On an accelerator a wait only orders streams. Ranks that share one group must start everything in one order.
    if (!device.is_cpu() || within_.is_embedded() || between_.is_embedded()) {
      second_level();
    } else {
      meter()->second_levels.emplace_back(meter()->transfers_begun, std::move(second_level));
    }

    const auto unpack_whole = [this, sharing, layout, destination] {
      if (!*sharing) throw CommunicationFailure("a gather between hosts was interrupted");
      const at::Tensor parcels = (*sharing)->wait().bytes;
      const at::Tensor whole = destination.defined() ? destination : pool_.take(layout.whole_bytes(), parcels.device());
      unpack(layout.packing({.is_padded = true, .ranks_per_host = within_.ranks()}).segments, parcels,
             parameters_in(whole, layout));
      return Arrival{whole};
    };
    return {[sharing] { return *sharing && (*sharing)->is_complete(); }, unpack_whole};
  }

  Work start_all_to_all(const SplitsRef& splits, c10::Device device, const ParcelWriter& write) override {
    return flat_.start_all_to_all(splits, device, write);
  }

  Work share_within_host(const at::Tensor& parcels, std::int64_t bytes) const {
    const auto write = [&](const std::vector<ByteRange>& pieces, const at::Tensor& buffer) {
      copy_pieces(parcels, {{0, bytes}}, buffer, pieces);
    };
    return within_.start_all_gather(Layout({{within_.ranks(), bytes}}, within_.ranks()), parcels.device(), write, {});
  }

  Communicator& flat_;
  Communicator& within_;
  Communicator& between_;
  BufferPool& pool_;
};

}  // namespace isoshard
