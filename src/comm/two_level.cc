#include "comm/two_level.h"

#include <optional>

#include "device/bytes.h"
#include "device/segments.h"

namespace isoshard {

Work TwoLevelCommunicator::share_within_host(const at::Tensor& parcels, std::int64_t bytes) const {
  const auto write = [&](const std::vector<ByteRange>& pieces, const at::Tensor& buffer) {
    copy_pieces(parcels, {{0, bytes}}, buffer, pieces);
  };
  return within_.start_all_gather(Layout({{within_.ranks(), bytes}}, within_.ranks()), parcels.device(), write, {});
}

Work TwoLevelCommunicator::start_all_gather(const Layout& layout, c10::Device device, const PieceWriter& write,
                                            const at::Tensor& destination) {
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

}  // namespace isoshard
