#include "comm/network.h"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <memory>
#include <numeric>
#include <optional>

#include "comm/communicator.h"
#include "device/buffer_pool.h"
#include "device/bytes.h"
#include "device/segments.h"

namespace isoshard {

// An all-gather that crosses each link between hosts once. Each rank first gathers from the ranks in its own place on
// the other hosts. The ranks of a host then share what they got.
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

Network::Network(Parts parts) : parts_(std::move(parts)), gathered_copies_(parts_.settings.keep_device_buffers) {}

const char* Network::transport() const {
  return parts_.medium == Medium::Solo ? "solo" : parts_.medium == Medium::SharedMemory ? "shm" : "c10d";
}

std::int64_t Network::threshold(std::int64_t usual) const {
  return std::max(kAlignment, usual / parts_.settings.threshold_divisor);
}

Bundle Network::share(std::string message, Tally tally) {
  ++meter().traffic.rounds;
  Bundle bundle;
  timed_wait(meter(), "round", [&] { bundle = parts_.control->share(std::move(message), std::move(tally)); });
  return bundle;
}

Communicator& Network::strided(int count, int stride) {
  if (count == ranks()) return world();
  std::unique_ptr<Communicator>& subgroup = subgroups_[{count, stride}];
  if (subgroup) return *subgroup;
  if (count == 1) return *(subgroup = make_solo_communicator(parts_.meter));
  const bool is_within_host = count_on_one_host(count, stride, ranks_per_host()) == count;
  const bool shares_memory = is_within_host && hosts_share_memory();
  Communicator& parent = shares_memory ? *parts_.host_memory : world();
  Members members;
  const int first = parent.rank() - parent.rank() / stride % count * stride;
  for (int member = 0; member < count; ++member) members.push_back(first + member * stride);
  subgroup = parent.split(members);
  if (is_within_host) subgroup->note_within_host();
  return *subgroup;
}

Communicator& Network::in_two_levels(int count, int stride, bool may_use_ring) {
  Communicator& flat = strided(count, stride);
  const int on_one_host = count_on_one_host(count, stride, ranks_per_host());
  const bool is_ring_faster =
      may_use_ring && !device().is_cpu() && count < kFewestGpusInTwoLevels / settings().threshold_divisor;
  if (on_one_host == 1 || on_one_host == count || is_ring_faster) return flat;
  std::unique_ptr<Communicator>& two_levels = two_levels_[{count, stride}];
  if (two_levels) return *two_levels;
  Communicator& within = strided(on_one_host, stride);
  Communicator& between = strided(count / on_one_host, stride * on_one_host);
  two_levels = std::make_unique<TwoLevelCommunicator>(flat, within, between, parts_.meter, gathered_copies_);
  return *two_levels;
}

Traffic Network::traffic() const {
  Traffic traffic = meter().traffic;
  traffic.peak_buffer_bytes = world().peak_buffer_bytes() + gathered_copies_.peak_bytes() +
                              (hosts_share_memory() ? parts_.host_memory->peak_buffer_bytes() : 0);
  traffic.control_messages = parts_.control->messages_sent();
  traffic.control_bytes = parts_.control->bytes_sent();
  return traffic;
}

std::string Network::place() const {
  return c10::str(meter().traffic.rounds, ".", meter().transfers_begun, ".", meter().traffic.transfers);
}

// The communicators go first, which frees the peers to answer on the control channel.
std::string Network::give_up(bool is_own_fault) noexcept {
  world().give_up();
  if (parts_.bypassed) parts_.bypassed->give_up();
  if (hosts_share_memory()) parts_.host_memory->give_up();
  for (const auto& [key, subgroup] : subgroups_) {
    if (subgroup) subgroup->give_up();
  }
  return parts_.control->give_up(is_own_fault);
}

int count_on_one_host(int count, int stride, int ranks_per_host) {
  return ranks_per_host % stride == 0 ? std::gcd(ranks_per_host / stride, count) : 1;
}

int ranks_per_host_among(const std::vector<std::uint64_t>& hosts) {
  std::size_t run = hosts.size();
  for (std::size_t rank = 1; rank < hosts.size(); ++rank) {
    if (hosts[rank] != hosts[rank - 1]) run = std::gcd(run, rank);
  }
  return static_cast<int>(run);
}

Network::Parts begin_network(Medium medium, Settings settings, c10::Device device) {
  Network::Parts parts{medium, std::move(settings), device, std::make_shared<Meter>()};
  parts.settings.check_interrupt = [users = parts.settings.check_interrupt, ours = parts.during_long_wait] {
    if (users) users();
    if (*ours) (*ours)();
  };
  return parts;
}

}  // namespace isoshard
